"""Keras' steps of Adam and SGD, operation for operation, on blocks that fit a CPU's cache.

Keras makes temporary copies of all the weights, five for Adam. They take memory, and getting their
pages from the system is slow.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from keras import ops

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.moves import shards_of, whole
from tensor_parallel_keras.runtimes.torch.tensor import SplitTensor

_BLOCK = 1 << 16  # entries for each thread

Step = Callable[..., None]
"""Takes a block each of two scratch tensors, a gradient, its weight and that weight's slots."""


def step_in_blocks(
    optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[Any], rate: Any
) -> bool:
    """False, with nothing done, where Keras' own step must be taken."""
    rows = [[each.value for each in (v, *private.slots_of(optimizer, v))] for v in variables]
    with private.without_rules():
        dtype = rows[0][0].dtype
        if not all(_suits(*pair, dtype) for pair in zip(gradients, rows, strict=True)):
            return False

    is_adam = isinstance(optimizer, keras.optimizers.Adam)
    step = _adam(optimizer, rate, dtype) if is_adam else _sgd(optimizer, rate)
    scratch = torch.empty(2, _BLOCK * torch.get_num_threads(), dtype=dtype, device="cpu")
    with private.without_rules():
        for gradient, row in zip(gradients, rows, strict=True):
            if isinstance(row[0], SplitTensor):
                held = [shards_of(gradient, row[0].cut), *(each.shards for each in row)]
            else:
                held = [[each] for each in (whole(gradient), *row)]
            for shards in zip(*held, strict=True):
                blocks = (each.reshape(-1).split(scratch.shape[1]) for each in shards)
                for block in zip(*blocks, strict=True):
                    step(*scratch[:, : len(block[0])], *block)
    return True


def _suits(gradient: Any, row: Sequence[torch.Tensor], dtype: torch.dtype) -> bool:
    """The weight and its slots must be laid out alike, and flatten without a copy."""
    shards = [shard for each in row for shard in getattr(each, "shards", [each])]
    return (
        isinstance(gradient, torch.Tensor)
        and dtype in (torch.float32, torch.float64)
        and (gradient.layout, gradient.shape) == (torch.strided, row[0].shape)
        and all(each.dtype == dtype and each.is_cpu for each in (gradient, *row))
        and len({getattr(each, "cut", None) for each in row}) == 1
        and all(shard.is_contiguous() for shard in shards)
    )


def _adam(adam: keras.Optimizer, rate: Any, dtype: torch.dtype) -> Step:
    betas, count = (adam.beta_1, adam.beta_2), ops.cast(adam.iterations + 1, dtype)
    first, second = (ops.power(ops.cast(beta, dtype), count) for beta in betas)
    alpha = ops.cast(rate, dtype) * ops.sqrt(1 - second) / (1 - first)

    def step(*block: torch.Tensor) -> None:
        above, below, gradient, weight, momentum, velocity, *highest = block
        momentum.mul_(betas[0]).add_(gradient, alpha=1 - betas[0])
        velocity.mul_(betas[1]).add_(torch.mul(gradient, gradient, out=above), alpha=1 - betas[1])
        if highest:
            velocity = torch.maximum(highest[0], velocity, out=highest[0])
        torch.sqrt(velocity, out=below).add_(adam.epsilon)
        weight.add_(torch.mul(momentum, alpha, out=above).div_(below), alpha=-1)

    return step


def _sgd(sgd: keras.Optimizer, rate: Any) -> Step:
    factor = -rate

    def step(*block: torch.Tensor) -> None:
        update, _, gradient, weight, *slots = block
        torch.mul(gradient, factor, out=update)
        if not slots:
            weight.add_(update)
            return
        momentum = slots[0].mul_(sgd.momentum).add_(update)
        if sgd.nesterov:
            weight.add_(update).add_(momentum, alpha=sgd.momentum)
        else:
            weight.add_(momentum)

    return step
