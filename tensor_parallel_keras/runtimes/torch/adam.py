"""Keras' Adam step, operation for operation, on blocks that fit a CPU's cache.

Keras makes five temporary copies of all the weights, and a CPU spends more time getting their
pages from the system than on the arithmetic.
"""

from collections.abc import Sequence
from typing import Any

import keras
import torch
from keras import ops

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.moves import shards_of, whole
from tensor_parallel_keras.runtimes.torch.tensor import SplitTensor

_BLOCK = 1 << 16  # entries for each thread


def step_in_blocks(
    adam: keras.Optimizer, gradients: Sequence[Any], variables: Sequence[keras.Variable], rate: Any
) -> bool:
    """False, with nothing done, where Keras' own step must be taken."""
    rows = [[each.value for each in (v, *private.adam_slots(adam, v))] for v in variables]
    with private.without_rules():
        dtype = rows[0][0].dtype
        if not all(_suits(*pair, dtype) for pair in zip(gradients, rows, strict=True)):
            return False

    rate, step = ops.cast(rate, dtype), ops.cast(adam.iterations + 1, dtype)
    first, second = (ops.power(ops.cast(beta, dtype), step) for beta in (adam.beta_1, adam.beta_2))
    alpha = rate * ops.sqrt(1 - second) / (1 - first)
    scratch = torch.empty(2, _BLOCK * torch.get_num_threads(), dtype=dtype)
    with private.without_rules():
        for gradient, row in zip(gradients, rows, strict=True):
            if isinstance(row[0], SplitTensor):
                held = [shards_of(gradient, row[0].cut), *(each.shards for each in row)]
            else:
                held = [[each] for each in (whole(gradient), *row)]
            for shards in zip(*held, strict=True):
                blocks = (each.reshape(-1).split(scratch.shape[1]) for each in shards)
                for block in zip(*blocks, strict=True):
                    _step(adam, alpha, *scratch[:, : len(block[0])], *block)
    return True


def _suits(gradient: Any, row: Sequence[torch.Tensor], dtype: torch.dtype) -> bool:
    """The weight and its slots must be laid out alike, and flatten without a copy."""
    shards = [shard for each in row for shard in getattr(each, "shards", [each])]
    return (
        isinstance(gradient, torch.Tensor)
        and (gradient.layout, gradient.shape) == (torch.strided, row[0].shape)
        and all(each.dtype == dtype and each.is_cpu for each in (gradient, *row))
        and len({getattr(each, "cut", None) for each in row}) == 1
        and all(shard.is_contiguous() for shard in shards)
    )


def _step(adam: keras.Optimizer, alpha: torch.Tensor, *block: torch.Tensor) -> None:
    above, below, gradient, weight, momentum, velocity, *highest = block
    momentum.mul_(adam.beta_1).add_(gradient, alpha=1 - adam.beta_1)
    velocity.mul_(adam.beta_2).add_(torch.mul(gradient, gradient, out=above), alpha=1 - adam.beta_2)
    if highest:
        velocity = torch.maximum(highest[0], velocity, out=highest[0])
    torch.sqrt(velocity, out=below).add_(adam.epsilon)
    weight.add_(torch.mul(momentum, alpha, out=above).div_(below), alpha=-1)
