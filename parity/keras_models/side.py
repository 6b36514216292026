"""A compiled Keras model as a reference or a candidate."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np

from parity import backends
from parity.judge.placement import CollectiveLog, Held
from parity.keras_models import private
from parity.keras_models.capture import Capture, named_leaves
from parity.keras_models.names import slot_names, variable_names
from parity.keras_models.recipe import Recipe
from parity.running.sides import Batch, Observation, State, backward_order
from parity.spill import release, stored
from parity.trace import Key, Trace, is_float


class Mesh(Protocol):
    """How values get to and from wherever a model lives. Our engine's `Runtime` is one."""

    ranks: tuple[int, ...]

    def scope(self) -> AbstractContextManager[Any]: ...

    def put(self, array: np.ndarray) -> Any: ...

    def fetch(self, tensor: Any) -> np.ndarray: ...

    def shards(self, tensor: Any) -> list[np.ndarray]: ...

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None: ...


class OneDevice:
    ranks: tuple[int, ...] = (0,)

    def scope(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def put(self, array: np.ndarray) -> Any:
        return keras.ops.convert_to_tensor(np.array(array), array.dtype.name)

    def fetch(self, tensor: Any) -> np.ndarray:
        return backends.current().to_numpy(tensor)

    def shards(self, tensor: Any) -> list[np.ndarray]:
        return [self.fetch(tensor)]

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None:
        variable.assign(self.put(shards[0]))


class KerasSide:
    """Runs `model`, which is compiled. If that is a wrapper, `inner` has the subject's layers.

    As a candidate it shards nothing; `ShardedSide` is for the engines that do.
    """

    def __init__(
        self, recipe: Recipe, model: keras.Model, inner: Any = None, mesh: Mesh | None = None
    ) -> None:
        self.recipe, self.model, self.mesh = recipe, model, mesh or OneDevice()
        self.inner = model if inner is None else inner
        self._backend = backends.current()
        names = variable_names(self.inner)
        self.weights = {names[id(each)]: each for each in self.inner.trainable_variables}
        self.buffers = {
            names[id(each)]: each
            for each in (self.inner.variables if recipe.random else self.inner.weights)
            if names[id(each)] not in self.weights
        }
        self.weight_names = [names[id(each)] for each in self.inner.weights]
        """Of `model.weights`, in that order."""
        with self.mesh.scope():
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            private.finish_building(model)

    @property
    def slots(self) -> dict[str, keras.Variable]:
        optimizer = self.model.optimizer
        return slot_names(optimizer.variables, self.weights) | private.untracked_slots(optimizer)

    def state(self) -> State:
        return State(*map(self._read, (self.weights, self.buffers, self.slots)))

    def observe(self, batch: Batch) -> Observation:
        """Layer outputs and gradients come from our own pass; `output` from plain `predict`."""
        found = self.run_pass(batch)
        return self._fetched(found, self.predict(batch))

    def probe(self, batch: Batch) -> Observation:
        found = self.run_pass(batch)
        return self._fetched(replace(found, layers={}, weights=[None] * len(self.weights)), {})

    def _fetched(self, found: backends.Pass, predicted: Mapping[str, np.ndarray]) -> Observation:
        scale = self.loss_scale()

        def gradient(tensor: Any) -> np.ndarray | None:
            value = None if tensor is None else self.mesh.fetch(tensor)
            return value if value is None or scale == 1 else np.asarray(value / scale, value.dtype)

        fetch = self.mesh.fetch
        trace: Trace = stored((Key("forward", n), fetch(v)) for n, v in found.layers.items())
        trace |= {Key("forward", name): value for name, value in predicted.items()}
        for name, leaf in named_leaves("output (training)", found.outputs):
            if leaf is not None:
                trace[Key("forward", name)] = fetch(leaf)
        trace[Key("loss", "loss")] = fetch(found.loss)
        weights = dict(zip(self.weights, found.weights, strict=True))
        order = backward_order(weights, [Key("forward", n).layer for n in found.layers])
        trace |= stored((Key("gradient", name), gradient(weights[name])) for name in order)
        for name, tensor in found.inputs.items():
            trace[Key("gradient", f"input:{name}")] = gradient(tensor)
        cotangents = stored((n, fetch(v)) for n, v in found.cotangents.items() if v is not None)
        return Observation(trace, cotangents, assigned=self._assigned or frozenset())

    def run_pass(self, batch: Batch) -> backends.Pass:
        with self._state_kept(training=True), self.mesh.scope():
            return self._gradients({name: self.mesh.put(each) for name, each in batch.items()})

    def predict(self, batch: Batch) -> dict[str, np.ndarray]:
        with self._state_kept(training=False):
            outputs = self.model.predict_on_batch(self.recipe.nest.unpack(batch)[0])
        return {
            n: np.array(leaf) for n, leaf in named_leaves("output", outputs) if leaf is not None
        }

    def step(self, batch: Batch) -> Trace:
        self._backend.reseed()
        logs = self.model.train_on_batch(*self.recipe.nest.unpack(batch), return_dict=True)
        return self.reported(logs)

    def reported(self, logs: Mapping[str, Any]) -> Trace:
        """The loss in a training step's logs."""
        if "loss" not in logs:
            return {}
        return {Key("loss", "reported loss"): np.asarray(logs["loss"], keras.config.floatx())}

    def loss_scale(self) -> float:
        optimizer = self.model.optimizer
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return float(self.mesh.fetch(optimizer.dynamic_scale.value))
        return float(optimizer.loss_scale_factor or 1)

    def holdings(self) -> list[Held] | None:
        return None

    def output_changes(self, batch: Batch, weight: str, rank: int, training: bool) -> bool:
        return False

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        return None

    def remarks(self) -> tuple[list[str], list[str]]:
        return [], []

    def copies(self) -> dict[str, list[np.ndarray]]:
        copies = {}
        for name, variable in {**self.weights, **self.buffers, **self.slots}.items():
            shards = self.mesh.shards(variable.value)
            if all(shard.shape == tuple(variable.shape) for shard in shards):
                copies[name] = shards
        return copies

    def save(self, folder: Path) -> None:
        self.model.save_weights(folder / "model.weights.h5")

    def restore(self, folder: Path) -> None:
        self.model.load_weights(folder / "model.weights.h5")

    _wants_cotangents = False
    _assigned: frozenset[str] | None = None

    @functools.cached_property
    def _gradients(self) -> backends.Gradients:
        nest = self.recipe.nest
        capture = Capture(self.inner)
        return self._backend.Gradients(
            self.model, capture, nest, nest.floats, self._wants_cotangents
        )

    def _read(self, variables: Mapping[str, keras.Variable]) -> dict[str, np.ndarray]:
        return stored((name, self.mesh.fetch(each.value)) for name, each in variables.items())

    @contextlib.contextmanager
    def _state_kept(self, training: bool, runs: bool = True) -> Iterator[None]:
        """A forward pass may advance seeds and moving statistics: put them back.

        It seldom assigns to a trainable weight, so all are watched only until a pass in training
        has shown which. One that is merely asked for its log may not have run.
        """
        self._backend.reseed()
        first = training and self._assigned is None
        watched = self.weights if first else {n: self.weights[n] for n in self._assigned or ()}
        variables = self.buffers | watched
        before = stored(
            ((name, index), shard)
            for name, variable in variables.items()
            for index, shard in enumerate(self.mesh.shards(variable.value))
        )
        yield
        changed = set()
        for name, variable in variables.items():
            now = self.mesh.shards(variable.value)
            old = [before[name, index] for index in range(len(now))]
            if any(a.tobytes() != b.tobytes() for a, b in zip(now, old, strict=True)):
                self.mesh.set_shards(variable, [np.array(each) for each in old])
                changed.add(name)
            release()
        if first and runs:
            self._assigned = frozenset(changed & watched.keys())


class ShardedSide(KerasSide):
    """A candidate whose weights are stored in shards."""

    def declared(self) -> Mapping[str, tuple[Any, str]]:
        """The state and reason that the engine gives for each weight, if it has a plan."""
        return {}

    def holdings(self) -> list[Held]:
        declared = self.declared()
        variables = {**self.weights, **self.buffers}

        def held(name: str, variable: keras.Variable, **facts: Any) -> Held:
            shapes = [shard.shape for shard in self.mesh.shards(variable.value)]
            return Held(name, tuple(variable.shape), shapes, **facts)

        found = []
        for name in self.weight_names:
            state, reason = declared.get(name, (None, ""))
            found.append(held(name, variables[name], declared=state, reason=reason))
        for name, slot in self.slots.items():
            found.append(held(name, slot, slot_of=name.rpartition(":")[0]))
        return found

    def output_changes(self, batch: Batch, weight: str, rank: int, training: bool) -> bool:
        variable = {**self.weights, **self.buffers}[weight]
        shards = self.mesh.shards(variable.value)
        poisoned = [
            np.full_like(shard, np.nan if is_float(shard) else 1) if each == rank else shard
            for each, shard in zip(self.mesh.ranks, shards, strict=True)
        ]

        def run() -> list[bytes]:
            if training:
                return [np.asarray(self.observe(batch).trace[Key("loss", "loss")]).tobytes()]
            return [each.tobytes() for each in self.predict(batch).values()]

        # The proof asks about one batch, and all before the first step.
        if training not in self._unpoisoned:
            self._unpoisoned[training] = run()
        self.mesh.set_shards(variable, poisoned)
        try:
            return run() != self._unpoisoned[training]
        finally:
            self.mesh.set_shards(variable, shards)

    @functools.cached_property
    def _unpoisoned(self) -> dict[bool, list[bytes]]:
        return {}

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        with self.mesh.scope():
            tensors = {name: self.mesh.put(each) for name, each in batch.items()}
        with self._state_kept(training=True, runs=False), self._around_log():
            return self._gradients.collectives(tensors, self.weight_names)

    def _around_log(self) -> AbstractContextManager[Any]:
        return self.mesh.scope()
