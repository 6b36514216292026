"""The model on one device, and its float64 twin."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from parity import backends
from parity.errors import in_reference
from parity.keras_models.recipe import Recipe, assign, floats_as
from parity.keras_models.side import KerasSide
from parity.running.sides import Batch, Observation, State
from parity.trace import Trace


class KerasReference(KerasSide):
    _wants_cotangents = True

    @property
    def scales_loss(self) -> bool:
        return isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)

    @functools.cached_property
    def adaptive(self) -> bool:
        optimizer = self.model.optimizer
        kind = type(getattr(optimizer, "inner_optimizer", optimizer))
        return kind is not type(keras.optimizers.SGD())  # on torch, that makes another class

    def observe(self, batch: Batch) -> Observation:
        with in_reference():
            return super().observe(batch)

    def step(self, batch: Batch) -> Trace:
        with in_reference():
            return super().step(batch)

    def load(self, state: State) -> None:
        assign({**self.weights, **self.buffers}, {**state.weights, **state.buffers})
        assign(self.slots, state.slots)

    def apply(self, gradients: Mapping[str, np.ndarray | None]) -> None:
        scale = self.loss_scale()
        values = [gradients.get(name) for name in self.weights]
        self._optimizer_step([None if v is None else self.mesh.put(v * scale) for v in values])

    @functools.cached_property
    def _optimizer_step(self) -> Callable[[Sequence[Any]], None]:
        return self._backend.optimizer_step(self.model)


class Twin(KerasSide):
    def __init__(self, recipe: Recipe, mode: str | None = None) -> None:
        """Where modes are what is compared, a twin in the candidate's would share its faults."""
        self._mode = mode or backends.current().TWIN_MODE
        with floats_as("float64"):
            self._subject = subject = recipe.build()
            # A twin seldom steps, and until then needs no optimizer slots.
            recipe.compile(subject.model, replace(subject, optimizer="sgd"), self._mode)
            super().__init__(recipe, subject.model)

    def load(self, state: State) -> None:
        assign({**self.weights, **self.buffers}, {**state.weights, **state.buffers})

    def run_pass(self, batch: Batch) -> backends.Pass:
        with self._scope():
            return super().run_pass(batch)

    def predict(self, batch: Batch) -> dict[str, np.ndarray]:
        """Not worth another program: the output in training shows the same rounding."""
        return {}

    def step(self, batch: Batch) -> Trace:
        with self._scope():
            if self.model.optimizer is not self._subject.optimizer:
                self.recipe.compile(self.model, self._subject, self._mode)
                self.model.optimizer.build(self.model.trainable_variables)
                vars(self).pop("_gradients", None)
            return super().step(batch)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        with floats_as("float64"), self._backend.calibrating(self.model):
            yield
