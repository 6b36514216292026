"""`tensor-parallel` and `tensor-parallel-exact`: our own engine, `TensorParallelKeras`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import keras

from parity.core.errors import Skip
from parity.core.holdings import CollectiveLog
from parity.core.keys import Key
from parity.core.mesh import BATCH_AXES
from parity.core.sides import Batch, Candidate, Remarks
from parity.core.wording import listed
from parity.frameworks.keras import backends, private
from parity.subjects import KerasModel
from parity.subjects.keras import meshes
from parity.subjects.keras.recipe import Recipe, large_ones
from parity.subjects.keras.registry import engine_named
from parity.subjects.keras.side import Declared, ShardedSide, on_each_rank
from tensor_parallel_keras import Plan, TensorParallelKeras, plan_model


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    mesh = recipe.job.mesh
    if len([name for name in mesh.names if name not in BATCH_AXES]) > 1:
        message = f"tensor-parallel has a data axis and one model axis, and not the mesh {mesh}"
        raise meshes.refusal(recipe.job, message)
    return on_each_rank(wrapped, recipe)


def plan_of(subject: KerasModel, world_size: int) -> Plan:
    return plan_model(subject.model, world_size, layout=subject.layout, exact=False)


def wrapped(recipe: Recipe) -> ShardedSide:
    """The candidate in this process: all of its ranks, or one of several."""
    subject, sizes = recipe.build(), recipe.job.mesh.sizes
    mesh = {"data" if name in BATCH_AXES else "model": n for name, n in sizes.items()}
    exact = engine_named(recipe.job.engine).exact
    model = TensorParallelKeras(subject.model, mesh=mesh, layout=subject.layout, exact=exact)
    recipe.compile(model, subject)
    for variable in large_ones(dict(enumerate(subject.model.weights))).values():
        backends.current().free(variable)  # the wrapper has its own shards
    return side_of(recipe, model)


def side_of(recipe: Recipe, model: TensorParallelKeras) -> ShardedSide:
    kind: type[_Side] = _Side
    if model.runtime.grid.data > 1:
        kind = _RowsInProcesses if backends.current().RANKS_ARE_PROCESSES else _RowsOnDevices
    return kind(recipe, model, model.sharded_model, model.runtime)


class _Side(ShardedSide):
    def remarks(self) -> Remarks:
        if self.model.plan.exact:  # its plan is settled by its first calls
            self.observe(self.recipe.sample)
        return super().remarks()

    def declared(self) -> Mapping[Key, Declared]:
        if (grid := self.model.runtime.grid).data > grid.model == 1:
            return dict.fromkeys(self.weight_keys, ("replicated", "the mesh splits only the batch"))
        placements = zip(self.weight_keys, self.model.plan.placements, strict=True)
        return {key: (each.state, each.reason) for key, each in placements}

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        if not hasattr(runtime := self.model.runtime, "traffic"):
            return super().collectives(batch)
        # This runtime runs a program in stages, so only it can find them to read their log.
        with runtime.traffic() as traffic:
            self.run_pass(batch)
        placements = zip(self.weight_keys, self.model.plan.placements, strict=True)
        gathered = frozenset(key.name for key, each in placements if each.name in traffic.gathered)
        return CollectiveLog(dict(traffic.counts), gathered)


_UNSPLIT = "no layer ran on a part of the batch, though the mesh has a data axis"


class _RowsOnDevices(_Side):
    """The proof that the batch is split: what each device holds of the layers' outputs."""

    def remarks(self) -> Remarks:
        replicas, found = self.model.runtime.grid.data, self.run_pass(self.recipe.sample)
        rows = len(self.recipe.sample[keras.tree.flatten(self.recipe.nest.x)[0]])
        if rows // self.recipe.job.accumulate % replicas:
            raise Skip(f"{rows} rows don't divide among {replicas} replicas: each would take all")
        outputs = keras.tree.flatten([list(found.layers.values()), found.outputs])
        split = any(
            each.shape[:1] == (rows,) and len(self.devices.shards(each)[0]) == rows // replicas
            for each in outputs
            if each is not None
        )
        return replace(super().remarks(), problems=[] if split else [_UNSPLIT])


class _RowsInProcesses(_Side):
    """A layer's output has only this replica's rows. That is the proof, and they are joined."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._batches = self.model.runtime.batches
        self._shapes: dict[tuple[tuple[int, ...], ...], dict[Key, tuple[int, ...]]] = {}
        self._split: set[Key] = set()
        # Its first call makes a trial, which must be neither captured nor counted.
        self._prepare(self.recipe.sample)
        self._whole = dict(self._batches.whole)

    def remarks(self) -> Remarks:
        if reason := self._whole.get(""):
            raise Skip(f"every replica would take the whole batch, since {reason}")
        names = [f"{name} ({reason})" for name, reason in self._whole.items()]
        notes = [f"Every replica takes the whole batch in {listed(names)}."] if names else []
        if not self._split and names:
            raise Skip(f"every replica would take the whole batch in {listed(names)}")
        return replace(super().remarks(), notes=notes, problems=[] if self._split else [_UNSPLIT])

    def run_pass(self, batch: Batch) -> backends.Pass:
        shapes, found = self._prepare(batch), super().run_pass(batch)
        layers = {key: self._joined(each, shapes[key]) for key, each in found.layers.items()}
        return replace(found, layers=layers)

    def _prepare(self, batch: Batch) -> dict[Key, tuple[int, ...]]:
        """The whole shape of each layer's output."""
        key = tuple(each.shape for each in batch.values())
        if key not in self._shapes:
            with self._batches.unsplit():
                whole = super().run_pass(batch).layers
            self._shapes[key] = {name: tuple(each.shape) for name, each in whole.items()}
            inputs = {name: self.devices.put(each) for name, each in batch.items()}
            for name in self.recipe.nest.floats:
                inputs[name].requires_grad_()
            with self._state_kept(training=True):
                private.training_loss(self.model, *self.recipe.nest.unpack(inputs))
            parts = super().run_pass(batch).layers
            self._split |= {name for name in whole if parts[name].shape != whole[name].shape}
        return self._shapes[key]

    def _joined(self, part: Any, shape: tuple[int, ...]) -> Any:
        axes = [axis for axis, size in enumerate(part.shape) if size != shape[axis]]
        return self._batches.replicas.joined(part, axes[0]) if axes else part
