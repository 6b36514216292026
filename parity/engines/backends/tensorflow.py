"""Shards and compilation on TensorFlow."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from parity.engines.backends import NO_GRAPH_REPLAY, Scope
from parity.errors import CaseError
from parity.keras_models.recipe import Recipe
from parity.keras_models.side import KerasSide


def local_ranks(world_size: int) -> tuple[int, ...]:
    return tuple(range(world_size))


def local_shards(tensor: Any) -> Sequence[Any]:
    if isinstance(tensor, dtensor.DVariable):
        return dtensor.unpack(tensor.read_value())
    return tensor.values if isinstance(tensor, tf.distribute.DistributedValues) else [tensor]


def set_shards(variable: Any, shards: Sequence[np.ndarray]) -> None:
    value = variable.value
    if isinstance(value, dtensor.DVariable):
        value.assign(dtensor.pack(list(map(tf.constant, shards)), value.layout))
    else:
        for copy, shard in zip(local_shards(value), shards, strict=True):
            copy.assign(shard)


def around_log(scope: Scope) -> AbstractContextManager[Any]:
    return scope()


class _Compiled(KerasSide):
    def remarks(self) -> tuple[list[str], list[str]]:
        return [], ["The candidate runs under tf.function with XLA.", NO_GRAPH_REPLAY]


def compiled_side(recipe: Recipe, model: Any) -> KerasSide:
    """With `jit_compile=True`, TensorFlow itself raises on whatever XLA can't compile."""
    if tf.config.functions_run_eagerly():
        raise CaseError("nothing would be compiled: tf.config.run_functions_eagerly is set")
    return _Compiled(recipe, model)
