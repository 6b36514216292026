"""Shards and compilation on torch."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from parity.backends.torch import from_numpy
from parity.engines.backends import Scope
from parity.keras_models.recipe import Recipe
from parity.keras_models.side import KerasSide


def local_ranks(world_size: int) -> tuple[int, ...]:
    return (dist.get_rank() if dist.is_initialized() else 0,)


def local_shards(tensor: Any) -> list[Any]:
    with torch.no_grad():
        return [tensor.to_local() if isinstance(tensor, DTensor) else tensor]


def set_shards(variable: Any, shards: Sequence[np.ndarray]) -> None:
    with torch.no_grad():
        local_shards(variable.value)[0].copy_(from_numpy(shards[0]))


def around_log(scope: Scope) -> AbstractContextManager[Any]:
    """Keras' dispatch mode must lie above the log's, so the pass opens the scope itself."""
    return contextlib.nullcontext()


def compiled_side(recipe: Recipe, model: Any) -> KerasSide:
    from parity.engines.backends.torch_compile import CompiledSide

    return CompiledSide(recipe, model)
