"""A model whose variables are the backend's own sharded tensors, as under `keras.distribution`."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from parity import backends
from parity.engines.backends import runtime
from parity.keras_models.capture import Capture
from parity.keras_models.side import KerasSide, OneDevice, ShardedSide
from parity.running.sides import Batch
from parity.trace import Trace


class Distributed(OneDevice):
    """A distribution holds only inside `scope`, since the reference shares the process."""

    def __init__(self, world_size: int, distribution: Any = None) -> None:
        self.ranks = runtime().local_ranks(world_size)
        self._distribution = distribution

    def scope(self) -> AbstractContextManager[Any]:
        return self._distribution.scope() if self._distribution else contextlib.nullcontext()

    def put(self, array: np.ndarray) -> Any:
        tensor = super().put(array)
        if self._distribution is None:
            return tensor
        layout = self._distribution.get_data_layout(array.shape)
        return keras.distribution.distribute_tensor(tensor, layout)

    def shards(self, tensor: Any) -> list[np.ndarray]:
        return [self.fetch(each) for each in runtime().local_shards(tensor)]

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None:
        runtime().set_shards(variable, shards)


class DistributedSide(KerasSide):
    def predict(self, batch: Batch) -> dict[str, np.ndarray]:
        with self.mesh.scope():
            return super().predict(batch)

    def step(self, batch: Batch) -> Trace:
        with self.mesh.scope():
            return super().step(batch)


class ShardedDistributedSide(DistributedSide, ShardedSide):
    def _around_log(self) -> AbstractContextManager[Any]:
        return runtime().around_log(self.mesh.scope)

    @functools.cached_property
    def _gradients(self) -> backends.Gradients:
        scope, nest = self.mesh.scope, self.recipe.nest

        class Scoped(self._backend.Gradients):  # type: ignore[name-defined]
            def __call__(self, batch: Mapping[str, Any]) -> backends.Pass:
                with scope():
                    return super().__call__(batch)

        return Scoped(self.model, Capture(self.inner), nest, nest.floats, False)
