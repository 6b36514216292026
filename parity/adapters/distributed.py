"""A model whose variables are the backend's own sharded tensors, as under `keras.distribution`."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from parity import frameworks
from parity.adapters.data_parallel import batch_size
from parity.core.errors import CaseError, Skip
from parity.core.keys import Key
from parity.core.pieces import Piece, Value
from parity.core.sides import Batch, Observation, Remarks, Trace
from parity.frameworks.keras import backends
from parity.frameworks.keras.capture import Capture
from parity.loop.loading import build_subject
from parity.subjects import KerasModel
from parity.subjects.keras.devices import OneDevice
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.side import KerasSide, ShardedSide


def device_mesh(sizes: Mapping[str, int]) -> keras.distribution.DeviceMesh:
    count, devices = math.prod(sizes.values()), keras.distribution.list_devices()
    if len(devices) < count:
        raise Skip(f"{count} ranks need as many devices, and there are {len(devices)}")
    return keras.distribution.DeviceMesh(tuple(sizes.values()), list(sizes), devices[:count])


def refuse_uneven_batch(recipe: Recipe, replicas: int) -> None:
    size = batch_size(recipe, recipe.sample) // recipe.accumulate
    if size % replicas:
        kind = "micro-batch" if recipe.accumulate > 1 else "batch"
        raise CaseError(
            f"a {kind} of {size} does not divide among {replicas} replicas: give the subject "
            "another batch_size, or inputs with other rows"
        )


def compiled_under(devices: "Distributed", recipe: Recipe) -> keras.Model:
    """Variables take their layout when they are made."""
    subject = build_subject(recipe.job, "float64" if recipe.float64 else None, devices.scope)
    assert isinstance(subject, KerasModel)
    with devices.scope():
        subject = recipe.start_from(subject)
        recipe.compile(subject.model, subject)
    return subject.model


class Distributed(OneDevice):
    """A distribution holds only inside `scope`, since the reference shares the process."""

    def __init__(self, world_size: int, distribution: Any = None) -> None:
        self.ranks = backends.current().local_ranks(world_size)
        self._distribution = distribution

    @property
    def replicas(self) -> int:
        """Into how many parts the distribution cuts a batch."""
        return self._distribution.num_model_replicas if self._distribution else 1

    @property
    def processes(self) -> int:
        """Among how many the batch is shared out before Keras gets it."""
        return self.replicas if backends.current().RANKS_ARE_PROCESSES else 1

    def own_rows(self, count: int) -> range:
        """Which of so many rows are this process's."""
        if self.processes == 1:
            return range(count)
        mesh, axis = self._distribution.device_mesh, self._distribution.batch_dim_name
        length = -(-count // self.processes)
        return range(count)[length * mesh.backend_mesh.get_local_rank(axis) :][:length]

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
    """Where ranks are processes, Keras takes from each only its own rows, and gives those back."""

    devices: Distributed

    def own_rows(self, batch: Batch) -> Batch:
        if self.devices.processes == 1:
            return batch
        return {name: each[self.devices.own_rows(len(each))] for name, each in batch.items()}

    def observe(self, batch: Batch) -> Observation[Any]:
        found = super().observe(batch)
        if self.devices.processes == 1:
            return found
        trace: dict[Key, Value] = dict(found.trace)
        for key in [key for key in trace if key.role == "output"]:
            part, whole = found.trace[key], found.trace.get(Key.of_output(key.part, training=True))
            if part.ndim and (whole is None or whole.shape != part.shape):
                count = len(part) * self.devices.processes if whole is None else len(whole)
                index = (self.devices.own_rows(count), *map(range, part.shape[1:]))
                trace[key] = [Piece(self.devices.ranks[0], part, index)]
        return replace(found, trace=trace)

    def predict(self, batch: Batch) -> dict[Key, np.ndarray]:
        with self.devices.scope():
            return super().predict(self.own_rows(batch))

    def step(self, batch: Batch) -> Trace:
        with self.devices.scope():
            return super().step(self.own_rows(batch))

    def _pieces(self, variable: keras.Variable) -> list[Piece]:
        return frameworks.pieces(variable)


class ShardedDistributedSide(DistributedSide, ShardedSide):
    def remarks(self) -> Remarks:
        return Remarks(only_splits_batch=self.devices.replicas == self.recipe.job.world_size > 1)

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

        return Scoped(self.model, Capture(self.inner), nest)
