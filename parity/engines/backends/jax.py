"""Shards and compilation on jax."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from parity.engines.backends import NO_GRAPH_REPLAY, Scope
from parity.errors import CaseError
from parity.keras_models.recipe import Recipe
from parity.keras_models.side import KerasSide


def local_ranks(world_size: int) -> tuple[int, ...]:
    return tuple(range(world_size))


def local_shards(tensor: Any) -> list[Any]:
    return [shard.data for shard in tensor.addressable_shards]


def set_shards(variable: Any, shards: Sequence[np.ndarray]) -> None:
    old = variable.value
    parts = [
        jax.device_put(np.array(new), shard.device)
        for new, shard in zip(shards, old.addressable_shards, strict=True)
    ]
    variable.assign(jax.make_array_from_single_device_arrays(old.shape, old.sharding, parts))


def around_log(scope: Scope) -> AbstractContextManager[Any]:
    return scope()


class _Compiled(KerasSide):
    def remarks(self) -> tuple[list[str], list[str]]:
        return [], ["The candidate runs under jax.jit.", NO_GRAPH_REPLAY]


def compiled_side(recipe: Recipe, model: Any) -> KerasSide:
    if jax.config.jax_disable_jit:
        raise CaseError("nothing would be compiled: jax_disable_jit is set")
    return _Compiled(recipe, model)
