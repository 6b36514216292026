"""Which devices a command runs on."""

import os
from typing import Any

from parity.subjects.script.orders import Orders

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def orders_for(device: str, command: str, is_reference: bool) -> dict[str, Any]:
    return {"device": device, "gpus": 1 if is_reference else 2}


def environment(orders: Orders) -> dict[str, str]:
    """An empty list would hide the stand-ins too. CUDA takes a word for one."""
    if orders.device == "cpu":
        return {_VISIBLE: "", "JAX_PLATFORMS": "cpu"}
    if orders.device == "stand-in" or os.environ.get(_VISIBLE) in ("", "-1"):
        return {_VISIBLE: "stand-in", "JAX_PLATFORMS": "cpu"}
    return {}
