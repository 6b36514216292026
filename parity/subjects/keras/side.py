"""A compiled Keras model as a reference or a candidate."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np

from parity.core.arrays import identical, is_float
from parity.core.holdings import CollectiveLog, Holding
from parity.core.keys import LOSS, REPORTED_LOSS, Key
from parity.core.pieces import Piece, Value, stored_pieces
from parity.core.sides import Batch, Candidate, Observation, Remarks, State, Trace
from parity.core.spill import release, stored
from parity.frameworks.keras import backends, optimizers, private, train_step
from parity.frameworks.keras.capture import Capture, models_outputs
from parity.frameworks.keras.names import backward_order, slots_by_key, variable_keys
from parity.launch.ranks import on_ranks
from parity.subjects.keras import meshes
from parity.subjects.keras.devices import Devices, OneDevice
from parity.subjects.keras.recipe import Recipe

Declared = tuple[Literal["split", "gathered", "replicated"] | None, str]
"""What an engine's plan says of a weight, and why."""


def on_each_rank(
    build: Callable[..., Candidate], recipe: Recipe, *args: object
) -> AbstractContextManager[Candidate]:
    """`build(recipe, *args)`: here, or in each process where the backend's ranks are processes."""
    if backends.current().RANKS_ARE_PROCESSES:
        return on_ranks(recipe.job.world_size, build, recipe, *args)
    return contextlib.nullcontext(build(recipe, *args))


class KerasSide:
    """Runs `model`, which is compiled. If that is a wrapper, `inner` has the subject's layers.

    As a candidate it shards nothing; `ShardedSide` is for the engines that do.
    """

    _wants_cotangents = False
    _assigned: frozenset[Key] | None = None

    def __init__(
        self,
        recipe: Recipe,
        model: keras.Model,
        inner: keras.Model | None = None,
        devices: Devices | None = None,
    ) -> None:
        self.recipe, self.model, self.devices = recipe, model, devices or OneDevice()
        self.inner = model if inner is None else inner
        self._backend = backends.current()
        keys = variable_keys(self.inner)
        self.weights = {keys[id(each)]: each for each in self.inner.trainable_variables}
        self.buffers = {
            keys[id(each)]: each
            for each in (self.inner.variables if recipe.random else self.inner.weights)
            if keys[id(each)] not in self.weights
        }
        self.weight_keys = [keys[id(each)] for each in self.inner.weights]
        """Of `model.weights`, in that order."""
        with self.devices.scope(), self._backend.compiling_quickly():
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            for optimizer, weights in self.optimizers.values():
                if not optimizer.built:
                    optimizer.build(list(weights.values()))
            private.finish_building(model)

    @property
    def optimizers(self) -> dict[str, tuple[keras.Optimizer, dict[Key, keras.Variable]]]:
        """Those that a step uses, by name, each with the weights that it was built for."""
        found = {optimizers.COMPILED: (self.model.optimizer, self.weights)}
        if not (own := self.recipe.own_step):
            return found
        held, variables = optimizers.optimizers_of(self.inner), self.weights | self.buffers
        return {
            name: found.get(name) or (held[name], {key: variables[key] for key in keys})
            for name, keys in own.trains.items()
        }

    @property
    def slots(self) -> dict[Key, keras.Variable]:
        found = {}
        for name, (optimizer, weights) in self.optimizers.items():
            for key, slot in slots_by_key(optimizer, weights).items():
                named = key if name == optimizers.COMPILED else key.under(key.check, name)
                found[named] = slot
        return found

    @property
    def variables(self) -> dict[Key, keras.Variable]:
        return self.weights | self.buffers | self.slots

    def state(self) -> Mapping[Key, Value]:
        return stored_pieces((key, self._pieces(each)) for key, each in self.variables.items())

    def observe(self, batch: Batch) -> Observation[Any]:
        """Layer outputs and gradients come from our own pass; `output` from plain `predict`."""
        found = self.run_pass(batch)
        return self._fetched(found, self.predict(batch))

    def probe(self, batch: Batch) -> Observation[np.ndarray | None]:
        found = self.run_pass(batch)
        return self._fetched(replace(found, layers={}, weights=[None] * len(self.weights)), {})

    def run_pass(self, batch: Batch) -> backends.Pass:
        with self._state_kept(training=True), self.devices.scope():
            return self._gradients({name: self.devices.put(each) for name, each in batch.items()})

    def predict(self, batch: Batch) -> dict[Key, np.ndarray]:
        if self.recipe.own_step and self.recipe.own_step.no_inference:
            return {}
        with self._state_kept(training=False):
            outputs = self.model.predict_on_batch(self.recipe.nest.unpack(batch)[0])
        return {key: np.array(each) for key, each in models_outputs(outputs).items()}

    def step(self, batch: Batch) -> Trace:
        self._backend.reseed()
        data = self.recipe.nest.unpack(batch)
        if self.recipe.own_step:
            with self.recipe.drawing():
                logs = train_step.fit_once(self.model, data)
            return self.reported({"loss": train_step.loss_in(logs)})
        return self.reported(self.model.train_on_batch(*data, return_dict=True))

    def reported(self, logs: Mapping[str, float]) -> Trace:
        """The loss in a training step's logs."""
        if "loss" not in logs:
            return {}
        return {REPORTED_LOSS: np.asarray(logs["loss"], keras.config.floatx())}

    def loss_scale(self) -> float:
        optimizer = self.model.optimizer
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return float(self.devices.fetch(optimizer.dynamic_scale.value))
        return float(optimizer.loss_scale_factor or 1)

    def holdings(self) -> list[Holding] | None:
        return None

    def remarks(self) -> Remarks:
        return Remarks()

    def save(self, folder: Path) -> None:
        self.model.save_weights(folder / "model.weights.h5")

    def restore(self, folder: Path) -> None:
        with self._backend.compiling_quickly():
            self.model.load_weights(folder / "model.weights.h5")

    def _pieces(self, variable: keras.Variable) -> list[Piece]:
        """Ranks with the same part of the batch hold copies of a variable, or blocks in order."""
        found, mesh = [], self.recipe.job.mesh
        shards = self.devices.shards(variable.value)
        for rank, shard in zip(self.devices.ranks, shards, strict=False):  # or one holds it for all
            sizes = enumerate(zip(shard.shape, variable.shape, strict=True))
            axis = next((i for i, (a, b) in sizes if a != b), None)
            if axis is None or meshes.batch_shares(mesh) == 1:
                found.append(Piece(rank, shard, along=axis))
                continue
            longest = -(-variable.shape[axis] // meshes.model_shares(mesh))
            start, index = longest * meshes.model_share(mesh, rank), list(map(range, shard.shape))
            index[axis] = range(start, start + shard.shape[axis])
            found.append(Piece(rank, shard, tuple(index)))
        return found

    def _fetched(
        self, found: backends.Pass, predicted: Mapping[Key, np.ndarray]
    ) -> Observation[np.ndarray | None]:
        fetch, gradient = self.devices.fetch, functools.partial(self._unscaled, self.loss_scale())
        trace: dict[Key, np.ndarray | None] = stored((k, fetch(v)) for k, v in found.layers.items())
        trace |= predicted
        trace |= {k: fetch(v) for k, v in models_outputs(found.outputs, training=True).items()}
        trace[LOSS] = fetch(found.loss)
        weights = dict(zip(self.weights, found.weights, strict=True))
        order = backward_order(weights, found.layers)
        trace |= stored((key.gradient, gradient(weights[key])) for key in order)
        trace |= {Key.of_input(name): gradient(each) for name, each in found.inputs.items()}
        cotangents = stored((k, fetch(v)) for k, v in found.cotangents.items() if v is not None)
        assigned = self._assigned or frozenset()
        if self.recipe.own_step:  # these step on other gradients than the pass shows
            assigned |= self.recipe.own_step.stepped_later
        return Observation(trace, cotangents, assigned=assigned)

    def _unscaled(self, scale: float, gradient: Any) -> np.ndarray | None:
        value = None if gradient is None else self.devices.fetch(gradient)
        return value if value is None or scale == 1 else np.asarray(value / scale, value.dtype)

    @functools.cached_property
    def _gradients(self) -> backends.Gradients:
        capture, nest = Capture(self.inner), self.recipe.nest
        kind = backends.step_gradients() if self.recipe.own_step else self._backend.Gradients
        return kind(self.model, capture, nest, self._wants_cotangents)

    def _read(self, variables: Mapping[Key, keras.Variable]) -> State:
        return stored((key, self.devices.fetch(each.value)) for key, each in variables.items())

    @contextlib.contextmanager
    def _state_kept(self, training: bool, runs: bool = True) -> Iterator[None]:
        """A forward pass may advance seeds and moving statistics: put them back.

        It seldom assigns to a trainable weight, so all are watched only until a pass in training
        has shown which. One that is merely asked for its log may not have run.
        """
        self._backend.reseed()
        first = training and self._assigned is None
        watched = self.weights if first else {k: self.weights[k] for k in self._assigned or ()}
        variables = self.buffers | watched
        before = stored(
            ((key, index), shard)
            for key, variable in variables.items()
            for index, shard in enumerate(self.devices.shards(variable.value))
        )
        with self.recipe.drawing():
            yield
        changed = set()
        for key, variable in variables.items():
            now = self.devices.shards(variable.value)
            old = [before[key, index] for index in range(len(now))]
            if not all(map(identical, now, old)):
                self.devices.set_shards(variable, [np.array(each) for each in old])
                changed.add(key)
            release()
        if first and runs:
            self._assigned = frozenset(changed & watched.keys())


class ShardedSide(KerasSide):
    """A candidate whose weights are stored in shards."""

    def declared(self) -> Mapping[Key, Declared]:
        """Empty for an engine that has no plan."""
        return {}

    def remarks(self) -> Remarks:
        mesh = self.recipe.job.mesh
        return Remarks(only_splits_batch=meshes.batch_shares(mesh) == mesh.size > 1)

    def holdings(self) -> list[Holding]:
        declared, variables = self.declared(), self.variables
        return [
            Holding(
                key,
                tuple(variables[key].shape),
                [shard.shape for shard in self.devices.shards(variables[key].value)],
                *declared.get(key, (None, "")),
            )
            for key in [*self.weight_keys, *self.slots]
        ]

    def output_changes(self, batch: Batch, weight: Key, rank: int, training: bool) -> bool:
        variable = (self.weights | self.buffers)[weight]
        shards = self.devices.shards(variable.value)
        poisoned = [
            np.full_like(shard, np.nan if is_float(shard) else 1) if each == rank else shard
            for each, shard in zip(self.devices.ranks, shards, strict=True)
        ]

        def run() -> list[bytes]:
            if training:
                return [np.asarray(self.observe(batch).trace[LOSS]).tobytes()]
            return [each.tobytes() for each in self.predict(batch).values()]

        # The proof asks about one batch, and all before the first step.
        if training not in self._unpoisoned:
            self._unpoisoned[training] = run()
        self.devices.set_shards(variable, poisoned)
        try:
            return run() != self._unpoisoned[training]
        finally:
            self.devices.set_shards(variable, shards)

    @functools.cached_property
    def _unpoisoned(self) -> dict[bool, list[bytes]]:
        return {}

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        with self.devices.scope():
            tensors = {name: self.devices.put(each) for name, each in batch.items()}
        with self._state_kept(training=True, runs=False), self._around_log():
            return self._gradients.collectives(tensors, [key.name for key in self.weight_keys])

    def _around_log(self) -> AbstractContextManager[Any]:
        return self.devices.scope()
