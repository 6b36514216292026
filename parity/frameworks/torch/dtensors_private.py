"""DTensor, in the older releases of torch that a script may run under too."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

if torch.__version__ < "2.5":  # it compares as a version
    from torch.distributed._tensor import DTensor, Partial, Replicate, distribute_tensor
    from torch.distributed._tensor.placement_types import Placement
else:
    from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, distribute_tensor

__all__ = ["DTensor", "Partial", "Placement", "Replicate", "cut"]
_CUTS_ALONE = "src_data_rank" in inspect.signature(distribute_tensor).parameters
"""Before 2.7, `distribute_tensor` always scatters from one rank."""


def cut(whole: torch.Tensor, mesh: Any, placements: Sequence[Any]) -> torch.Tensor:
    """This rank's part of a tensor that every rank has. It takes no collective."""
    if _CUTS_ALONE:
        return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()
    if (coordinates := mesh.get_coordinate()) is None:
        return whole.new_empty(0)
    for axis, each in enumerate(placements):
        if each.is_shard():
            parts, _ = each._split_tensor(whole, mesh.size(axis), with_padding=False)
            whole = parts[coordinates[axis]]
    return whole
