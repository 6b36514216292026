"""Megatron's collectives: each is one operation forward and another backward."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, ahead: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        context.back = back
        return ahead(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(gradient), None, None


def own_numbers(total: int) -> range:
    """This rank's equal block of so many layers or experts."""
    count = total // dist.get_world_size()
    return range(count * dist.get_rank(), total)[:count]


def whole_name(total: int, name: str) -> str:
    """The reference's name for one in a list of which this rank has only its `own_numbers`."""
    return re.sub(r"\d+", lambda number: str(own_numbers(total)[int(number[0])]), name, count=1)


def all_reduce(x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Autodiff knows nothing of it."""
    x = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, op)
    return x


def all_gather(x: Tensor) -> list[Tensor]:
    """Of shards that have one shape. Autodiff knows nothing of it."""
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.detach().contiguous())
    return parts


def fan_out(x: Tensor) -> Tensor:
    """Forward, nothing. Backward, the sum of the ranks' gradients."""
    return _Paired.apply(x, torch.clone, all_reduce)


def sum_over_ranks(x: Tensor) -> Tensor:
    """Forward, the sum. Backward, nothing."""
    return _Paired.apply(x, all_reduce, torch.clone)


def sum_both_ways(x: Tensor) -> Tensor:
    """For a sum that every rank's own loss depends on."""
    return _Paired.apply(x, all_reduce, all_reduce)


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Forward, all-to-all with so many rows to and from each rank. Backward, the way back."""

    def send(x: Tensor, out_of: list[int], into: list[int]) -> Tensor:
        result = x.new_empty(sum(into), *x.shape[1:])
        dist.all_to_all_single(result, x.detach().contiguous(), into, out_of)
        return result

    return _Paired.apply(rows, lambda x: send(x, sent, received), lambda x: send(x, received, sent))


def join(x: Tensor, order: int = 1, kept: int | None = None) -> Tensor:
    """Forward, the ranks' columns side by side. Backward, the columns of rank `kept`: its own."""
    kept = dist.get_rank() if kept is None else kept
    return _Paired.apply(
        x,
        lambda x: torch.cat(all_gather(x)[::order], -1),
        lambda gradient: gradient.chunk(dist.get_world_size(), -1)[kept],
    )
