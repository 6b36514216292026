"""What FSDP, first and second, keeps to itself: flat parameters and precision policies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._runtime_utils import _reshard


@dataclass(frozen=True)
class FlatRun:
    """The entries of one flattened weight that this rank holds."""

    parameter: torch.Tensor
    """What an optimizer is given. It may hold runs of other weights too."""
    span: slice | None
    """The run's entries in the parameter; None if that is the weight's own."""
    start: int
    """In the weight."""
    count: int
    shape: tuple[int, ...]
    """Of the whole weight."""
    owners: list[tuple[nn.Module, str]]
    """Each module that has the weight, and its name there."""
    sharded: bool

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of this run in the parameter, in its gradient or in one of its slots."""
        return tensor.detach().view(-1)[self.span or slice(self.count)]


def flat_runs(module: nn.Module) -> Iterator[tuple[str, FlatRun]]:
    """Each weight that FSDP1 has flattened, by its path from the module."""
    for path, each in module.named_modules():
        for name, run in own_flat_runs(each):
            yield f"{path}.{name}".removeprefix("."), run


def own_flat_runs(module: nn.Module) -> Iterator[tuple[str, FlatRun]]:
    """Those of one FSDP1 wrapper, without the wrappers inside it."""
    if not (isinstance(module, FullyShardedDataParallel) and vars(module).get("_handle")):
        return
    flat, sharded = module._handle.flat_param, module._handle.uses_sharded_strategy
    for number, (own, shard) in enumerate(
        zip(flat._param_infos, flat._shard_param_infos, strict=True)
    ):
        owners = [(own.module, own.param_name)] + [
            (each.module, each.param_name)
            for each in flat._shared_param_infos
            if each.prim_module is own.module and each.prim_param_name == own.param_name
        ]
        offset, count = shard.offset_in_shard or 0, shard.numel_in_shard or 0
        parameter = flat if flat._params is None else flat._params[number]
        span = slice(offset, offset + count) if flat._params is None else None
        start, shape = shard.intra_param_start_idx or 0, tuple(flat._shapes[number])
        yield flat._fqns[number], FlatRun(parameter, span, start, count, shape, owners, sharded)


def is_second(module: nn.Module) -> bool:
    """Whether it is an `FSDPModule`, a class that has no public name before torch 2.6."""
    return hasattr(type(module), "_get_fsdp_state")


def reshard(module: nn.Module) -> None:
    """After a forward pass alone, FSDP's parameters are still gathered."""
    for each in module.modules():
        if is_second(each):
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
        if (second := is_second(each)) or isinstance(each, FullyShardedDataParallel):
            policy: Any = each._get_fsdp_state()._mp_policy if second else each.mixed_precision
            yield from (policy.param_dtype, policy.reduce_dtype)
