"""The GPUs of this machine, and how a command is kept off them."""

import os
import re
import subprocess

from parity.subjects.script.orders import Orders

VISIBLE = "CUDA_VISIBLE_DEVICES"


def real_gpus() -> int:
    """Those that a command would see. The harness's own Python may have no framework to ask."""
    try:
        shown = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    found = len(re.findall(r"^GPU \d+:", shown.stdout, re.MULTILINE))
    if (visible := os.environ.get(VISIBLE)) is None:
        return found
    return min(found, sum(bool(re.match(r" *(\d|GPU-|MIG-)", each)) for each in visible.split(",")))


def environment(orders: Orders) -> dict[str, str]:
    """An empty list of GPUs would hide the stand-ins too. CUDA takes any word for an empty list."""
    if orders.device == "cpu":  # accelerate's ranks would otherwise each train alone
        return {VISIBLE: "", "JAX_PLATFORMS": "cpu", "ACCELERATE_USE_CPU": "true"}
    if orders.device == "stand-in" or os.environ.get(VISIBLE) in ("", "-1"):
        return {VISIBLE: "stand-in", "JAX_PLATFORMS": "cpu"}
    return {}
