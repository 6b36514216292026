"""A model whose variables are the backend's own sharded tensors, as under `keras.distribution`."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from parity import frameworks
from parity.core.keys import Key
from parity.core.pieces import Piece
from parity.core.sides import Batch, Trace
from parity.frameworks.keras import backends
from parity.frameworks.keras.capture import Capture
from parity.subjects.keras.devices import OneDevice
from parity.subjects.keras.side import KerasSide, ShardedSide


class Distributed(OneDevice):
    """A distribution holds only inside `scope`, since the reference shares the process."""

    def __init__(self, world_size: int, distribution: Any = None) -> None:
        self.ranks = backends.current().local_ranks(world_size)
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
        return [self.fetch(each) for each in backends.current().local_shards(tensor)]

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None:
        backends.current().set_shards(variable, shards)


class DistributedSide(KerasSide):
    def predict(self, batch: Batch) -> dict[Key, np.ndarray]:
        with self.devices.scope():
            return super().predict(batch)

    def step(self, batch: Batch) -> Trace:
        with self.devices.scope():
            return super().step(batch)

    def _pieces(self, variable: keras.Variable) -> list[Piece]:
        return frameworks.pieces(variable)


class ShardedDistributedSide(DistributedSide, ShardedSide):
    def _around_log(self) -> AbstractContextManager[Any]:
        """On torch, Keras' dispatch mode must lie above the log's, so the pass opens the scope."""
        return (
            contextlib.nullcontext() if self._backend.RANKS_ARE_PROCESSES else self.devices.scope()
        )

    @functools.cached_property
    def _gradients(self) -> backends.Gradients:
        scope, nest = self.devices.scope, self.recipe.nest

        class Scoped(self._backend.Gradients):  # type: ignore[name-defined]
            def __call__(self, batch: Mapping[str, Any]) -> backends.Pass:
                with scope():
                    return super().__call__(batch)

        return Scoped(self.model, Capture(self.inner), nest, nest.floats, False)
