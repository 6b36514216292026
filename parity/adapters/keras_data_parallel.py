"""`keras-data-parallel`: Keras' own `DataParallel`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import keras
import numpy as np

from parity.adapters import data_parallel
from parity.adapters.distributed import (
    Distributed,
    DistributedSide,
    compiled_under,
    device_mesh,
    refuse_uneven_batch,
)
from parity.core.keys import Key
from parity.core.pieces import Piece, Value
from parity.core.records import Divergence
from parity.core.sides import Batch, Candidate, Observation
from parity.frameworks.keras import backends
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.side import on_each_rank


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    refuse_uneven_batch(recipe, recipe.job.world_size)
    return on_each_rank(_side, recipe)


def explain(recipe: Recipe, model: keras.Model, failure: Divergence) -> str:
    """On jax the replicas run one program on the whole batch, so nothing is theirs alone."""
    if not backends.current().RANKS_ARE_PROCESSES or recipe.job.world_size == 1:
        return ""
    if failure.check == "loss":
        return data_parallel.explain(recipe, model, failure)
    if failure.check != "forward":
        return ""
    return (
        "On torch each replica sees only its share of the batch, so batch statistics, as in "
        "BatchNormalization, are its own."
    )


def _side(recipe: Recipe) -> Candidate:
    size = recipe.job.world_size
    distribution = keras.distribution.DataParallel(device_mesh({"batch": size}))
    in_processes = backends.current().RANKS_ARE_PROCESSES
    devices = (_LocalTensors if in_processes else Distributed)(size, distribution)
    model = compiled_under(devices, recipe)
    return (_Replica if in_processes else DistributedSide)(recipe, model, devices=devices)


class _LocalTensors(Distributed):
    def put(self, array: np.ndarray) -> object:
        return keras.ops.convert_to_tensor(np.array(array), array.dtype.name)


class _Replica(DistributedSide):
    """One process under torch's DDP, which averages the replicas' gradients in the step."""

    def observe(self, batch: Batch) -> Observation[Value]:
        count, (rank,) = self.devices.processes, self.devices.ranks
        size = data_parallel.batch_size(self.recipe, batch)
        whole = self._fetched(self.run_pass(batch), {}).trace
        found = self._fetched(self.run_pass(self.own_rows(batch)), self.predict(batch))
        trace: dict[Key, Value] = {}
        left_out = {}
        for key, array in found.trace.items():
            piece = Piece(rank, array)
            if array is not None and key.role in ("loss", "weight"):
                piece = replace(piece, term=rank, factor=1 / count)
            elif array is not None and key.role == "input":
                piece = replace(piece, along=0, factor=1 / count)
            elif array is not None:
                shape = _shape_in(whole, key)
                axis = data_parallel.batch_axis(array.shape, shape, size // count, size)
                piece = replace(piece, along=axis)
                if axis is None and array.shape != shape and key.role == "layer":
                    left_out[key] = data_parallel.NO_BATCH_AXIS
            trace[key] = [piece]
        return Observation(trace, left_out=left_out)


def _shape_in(trace: Mapping[Key, np.ndarray | None], key: Key) -> tuple[int, ...] | None:
    found = trace.get(Key.of_output(key.part, training=True) if key.role == "output" else key)
    return None if found is None else found.shape
