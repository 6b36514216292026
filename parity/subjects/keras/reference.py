"""The model on one device, and its float64 twin."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from parity.core import spill
from parity.core.errors import in_reference
from parity.core.keys import Key
from parity.core.sides import Batch, GivenState, Observation, State, Trace
from parity.frameworks.keras import backends, private, train_step
from parity.frameworks.keras.state import floats_as
from parity.subjects.keras.recipe import Recipe, assign, large_ones
from parity.subjects.keras.side import KerasSide

_STEP = ("train_on_batch", "make_train_function", "train_step", "compute_metrics", "metrics")


class _Loaded(KerasSide):
    """A side that is given its state before each use, and so need not keep it in between."""

    _unloaded = False

    def state(self) -> State:
        return self._read(self.variables)

    def unload(self) -> None:
        for variable in large_ones(self.variables).values():
            self._backend.free(variable)
        self._unloaded = True
        private.forget_last_step(self.model)
        spill.trim_heap()

    def _load(self, variables: Mapping[Key, keras.Variable], values: GivenState) -> None:
        large = large_ones(self.variables)
        for key, variable in large.items():
            if (given := key in values and key in variables) or self._unloaded:
                value = values[key] if given else np.zeros(tuple(variable.shape))
                self._backend.refill(variable, np.asarray(value, variable.dtype))
                spill.release()
        self._unloaded = False
        assign({key: each for key, each in variables.items() if key not in large}, values)


class KerasReference(_Loaded):
    _wants_cotangents = True
    _rounding_seed = 0
    steps_on_gradients = False
    """If so, Keras' training step is not compiled: it would add nothing to the pass."""

    def round_randomly(self, seed: int) -> None:
        self._rounding_seed = seed

    def run_pass(self, batch: Batch) -> backends.Pass:
        """The seed is an argument, so that one compiled program serves every run."""
        return super().run_pass(
            batch | {backends.ROUNDING_SEED: np.array(self._rounding_seed, np.int32)}
        )

    @property
    def scales_loss(self) -> bool:
        return isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)

    @functools.cached_property
    def adaptive(self) -> bool:
        used = [getattr(each, "inner_optimizer", each) for each, _ in self.optimizers.values()]
        plain = type(keras.optimizers.SGD())  # on torch, that makes another class
        return any(type(each) is not plain for each in used)

    def observe(self, batch: Batch) -> Observation[np.ndarray | None]:
        with in_reference(), self._backend.compiling_quickly():
            return super().observe(batch)

    def step(self, batch: Batch) -> Trace:
        with in_reference(), self._backend.compiling_quickly():
            if not self.steps_on_gradients or self._assigned != frozenset():
                return super().step(batch)
            found = self.run_pass(batch)
            loss = self.devices.fetch(found.loss)
            self._step_on(dict(zip(self.weights, found.weights, strict=True)))
            return self.reported({"loss": float(loss)})

    def has_plain_step(self) -> bool:
        """Whether it is Keras' own, and changes nothing but by its gradients."""
        model = self.model
        own = not any(train_step.overrides(model, name) for name in _STEP)
        constrained = any(each.constraint or each.overwrite_with_gradient for each in model.weights)
        return own and not (self.buffers or constrained)

    def load(self, state: GivenState) -> None:
        self._load(self.variables, state)

    def apply(self, gradients: Trace) -> None:
        scale = self.loss_scale()

        def tensor(gradient: np.ndarray | None) -> Any:
            spill.release()
            if gradient is None:
                return None
            scaled = self._backend.from_numpy(np.asarray(gradient * scale))
            return keras.ops.convert_to_tensor(scaled)  # on the model's device

        self._step_on({key: tensor(gradients.get(key.gradient)) for key in self.weights})

    def _step_on(self, gradients: Mapping[Key, Any]) -> None:
        for step, keys in self._optimizer_steps:
            step([gradients.get(key) for key in keys])

    @functools.cached_property
    def _optimizer_steps(self) -> list[tuple[Callable[[Sequence[Any]], None], list[Key]]]:
        return [
            (self._backend.optimizer_step(self.model, each, list(weights.values())), list(weights))
            for each, weights in self.optimizers.values()
        ]


class Twin(_Loaded):
    _keeps_float64 = True

    def __init__(self, recipe: Recipe, mode: str | None = None) -> None:
        """Where modes are what is compared, a twin in the candidate's would share its faults."""
        self._mode = mode or backends.current().TWIN_MODE
        with floats_as("float64"):
            self._subject = subject = recipe.build()
            # A twin seldom steps, and until then needs no optimizer slots.
            optimizer = subject.optimizer if recipe.own_step else "sgd"
            recipe.compile_reference(replace(subject, optimizer=optimizer), self._mode)
            super().__init__(recipe, subject.model)

    def load(self, state: GivenState) -> None:
        self._load(self.weights | self.buffers, state)

    def run_pass(self, batch: Batch) -> backends.Pass:
        """What a layer casts to float32 would round here as in the reference, and so go unseen."""
        with self._scope():
            if self._keeps_float64:
                buffers = self._read(self.buffers)
                try:
                    with private.float64_kept():
                        return super().run_pass(batch)
                except Exception:  # the layer needs its cast, as to meet a float32 constant
                    self._keeps_float64 = False
                    assign(self.buffers, buffers)
            return super().run_pass(batch)

    def predict(self, batch: Batch) -> dict[Key, np.ndarray]:
        """Not worth another program: the output in training shows the same rounding."""
        return {}

    def step(self, batch: Batch) -> Trace:
        with self._scope():
            if self.model.optimizer is not self._subject.optimizer:
                self.recipe.compile_reference(self._subject, self._mode)
                self.model.optimizer.build(self.model.trainable_variables)
                vars(self).pop("_gradients", None)
            return super().step(batch)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        with floats_as("float64"), self._backend.calibrating(self.model):
            yield
