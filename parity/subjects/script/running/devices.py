"""Which devices a command runs on."""

from typing import Any

from parity.subjects.script.orders import Orders


def orders_for(device: str, command: str, is_reference: bool) -> dict[str, Any]:
    return {"device": device}


def environment(orders: Orders) -> dict[str, str]:
    return {}
