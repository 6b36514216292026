"""This process's rank, and its part of a tensor. It needs only torch."""

import sys
from typing import Any

import torch
import torch.distributed as dist


def local(tensor: Any) -> Any:
    """This rank's part, sharing its memory."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def is_dtensor(tensor: Any) -> bool:
    # The module is slow to import, and without it there is no DTensor. Before 2.5 it is private.
    module = sys.modules.get("torch.distributed._tensor") or sys.modules.get(
        "torch.distributed.tensor"
    )
    return isinstance(tensor, getattr(module, "DTensor", ()))


def process() -> tuple[int, int] | None:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.get_rank(), dist.get_world_size()
