"""What FSDP, first and second, keeps to itself: flat parameters and precision policies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._runtime_utils import _reshard


@dataclass(frozen=True)
class FlatRun:
    """The entries of one flattened weight that this rank holds."""

    parameter: torch.Tensor
    """What an optimizer is given. It may hold runs of other weights too."""
    offset: int
    """In the parameter."""
    start: int
    """In the weight."""
    count: int
    sharded: bool

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of this run in the parameter, in its gradient or in one of its slots."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.count]


def flat_runs(module: nn.Module) -> Iterator[tuple[str, FlatRun]]:
    """Each weight that FSDP1 has flattened, by its path from the module."""
    for path, handle in _handles(module):
        flat = handle.flat_param
        for number, (name, info) in enumerate(
            zip(flat._fqns, flat._shard_param_infos, strict=True)
        ):
            own = handle._use_orig_params
            run = FlatRun(
                flat._params[number] if own else flat,
                0 if own else info.offset_in_shard or 0,
                info.intra_param_start_idx or 0,
                info.numel_in_shard or 0,
                handle.uses_sharded_strategy,
            )
            yield f"{path}.{name}".removeprefix("."), run


def reshard(module: nn.Module) -> None:
    """After a forward pass alone, FSDP's parameters are still gathered."""
    for each in module.modules():
        if isinstance(each, FSDPModule):
            each.reshard()
        elif isinstance(each, FullyShardedDataParallel) and each._is_root is not None:
            if not (handle := each._handle):
                continue
            if handle.uses_sharded_strategy and not handle.needs_unshard():
                _reshard(each, handle, True)
            # Only a backward pass removes this hook, and a change of dtype leaves it dead.
            if hook := vars(handle.flat_param).pop("_post_backward_hook_state", None):
                hook[-1].remove()


def policy_dtypes(module: nn.Module) -> Iterator[torch.dtype | None]:
    """Those in which FSDP is told to compute and to reduce."""
    for each in module.modules():
        if isinstance(each, FSDPModule | FullyShardedDataParallel):
            is_second = isinstance(each, FSDPModule)
            policy: Any = each._get_fsdp_state()._mp_policy if is_second else each.mixed_precision
            yield from (policy.param_dtype, policy.reduce_dtype)


def _handles(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, each in module.named_modules():
        if isinstance(each, FullyShardedDataParallel) and each._handle:
            yield path, each._handle
