"""`SyncBatchNorm`, whose kernels torch has only for GPUs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from parity.subjects.script.probe.torch.stand_in.machine import Machine, widened
from parity.subjects.script.probe.torch.stand_in.patching import Function, around


def install(machine: Machine) -> None:
    def forward(plain: Function, norm: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
        if not (norm.training and dist.is_initialized()):
            return plain(norm, input)
        machine.note("SyncBatchNorm")
        if dist.get_world_size(norm.process_group) == 1:
            return nn.BatchNorm1d.forward(norm, input)
        return _over_ranks(norm, input)

    around(nn.SyncBatchNorm, "forward", forward)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        dist.all_reduce(total := own.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradient, context.group), None


def _over_ranks(norm: nn.SyncBatchNorm, given: torch.Tensor) -> torch.Tensor:
    x = widened(given).movedim(1, -1)
    rows, group = x.reshape(-1, x.shape[-1]), norm.process_group
    count = _Sum.apply(torch.tensor(len(rows)), group)
    mean = _Sum.apply(rows.sum(0), group) / count
    squares = _Sum.apply((rows - mean).square().sum(0), group)
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            share = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            for kept, new in ((norm.running_mean, mean), (norm.running_var, squares / (count - 1))):
                kept.lerp_(new.to(kept.dtype), share)
    y = (x - mean) * (squares / count + norm.eps).rsqrt()
    y = y if norm.weight is None else y * norm.weight
    y = y if norm.bias is None else y + norm.bias
    return torch.empty_like(given).copy_(y.movedim(-1, 1))
