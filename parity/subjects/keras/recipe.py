"""How to build one side's model, so that every side, in any process, starts as the same model."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import keras
import numpy as np

from parity.core import spill
from parity.core.errors import CaseError
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.sides import GivenState, State
from parity.frameworks.keras import backends, dropout, hub, optimizers, private, train_step
from parity.frameworks.keras.names import variable_keys
from parity.frameworks.keras.nest import Nest
from parity.judge.constants import FALLBACK_RATE
from parity.loop.loading import build_subject
from parity.subjects.keras import KerasModel

Name = TypeVar("Name")

_COMPILE: dict[str, dict[str, bool]] = {
    "auto": {},
    "eager": {"run_eagerly": True, "jit_compile": False},
    "compiled": {"jit_compile": True},
}


@dataclass(frozen=True)
class OwnStep:
    """What the `train_step` does of a model that is defined by it."""

    trains: Mapping[str, tuple[Key, ...]] = field(default_factory=dict)
    """The weights that each optimizer is given, by its name in `optimizers_of`."""
    stepped_later: frozenset[Key] = frozenset()
    """The weights whose gradients it computes after an optimizer has already stepped."""
    no_inference: str = ""
    """Why the model can't predict on the step's inputs, if it can't."""


@dataclass(frozen=True)
class Recipe:
    job: Job
    nest: Nest
    """How a batch is laid out."""
    start: State = field(repr=False)
    rate: float = FALLBACK_RATE
    """The learning rate of the SGD that the harness supplies."""
    random: bool = True
    """False if random layers are switched off."""
    float64: bool = False
    sample: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    """A batch like those that the candidate will get."""
    accumulate: int = 1
    """Over how many calls the optimizer accumulates gradients."""
    dense_gradients: bool = False
    """Whether the reference and its twin make sparse gradients dense, as the candidate does."""
    own_step: OwnStep | None = None
    """None for a model that its `call` and a loss describe."""

    def build(self) -> KerasModel:
        """A new subject, its model in the starting state and not yet compiled."""
        backend, dtype = backends.current(), "float64" if self.float64 else None
        with backend.compiling_quickly():
            with backend.rebuilding(), self.drawing():
                subject = build_subject(self.job, dtype, weights=False)
            assert isinstance(subject, KerasModel)
            return self.start_from(subject)

    def drawing(self) -> AbstractContextManager[Any]:
        """Around whatever may run the model's own step, which often draws noise."""
        return backends.current().reseeding_all_draws() if self.own_step else nullcontext()

    def start_from(self, subject: KerasModel) -> KerasModel:
        model = subject.model
        hub.drop_preprocessor(model)
        if self.float64:
            _to_float64(model)
        if not self.random:
            dropout.silence_random_layers(model)
        keys = variable_keys(model)
        variables = {keys[id(each)]: each for each in model.variables}
        if variables.keys() != self.start.keys():
            odd = sorted(variables.keys() ^ self.start.keys())
            raise CaseError(f"the case builds another model each time: see {odd[0].name}")
        assign(variables, self.start)
        if self._stays_compiled(model):
            if subject.optimizer is not None or subject.loss is not None:
                raise CaseError(
                    f"{model.name} has a `compile` of its own: give the optimizer and the loss to "
                    "that, and not to parity.KerasModel"
                )
            if self.accumulate > 1:
                model.optimizer.gradient_accumulation_steps = self.accumulate
            return replace(subject, optimizer=model.optimizer)
        compiled = getattr(model, "compiled", False)
        has_loss = subject.loss or getattr(model, "loss", None) or self.nest.y is not None
        return replace(
            subject,
            loss=loss_of(subject) if has_loss else None,
            optimizer=self._optimizer(
                subject.optimizer or (model.optimizer if compiled else None), model
            ),
        )

    def compile(self, model: keras.Model, subject: KerasModel, mode: str | None = None) -> None:
        """Compile `model`, which is the model of a subject from `build`, or a wrapper of it."""
        options = _COMPILE[mode or self.job.mode]
        if self._stays_compiled(subject.model):
            for name, value in options.items():
                setattr(model, name, value)
            return
        model.compile(
            optimizer=subject.optimizer,
            loss=subject.loss,
            loss_weights=private.loss_weights(subject.model),
            auto_scale_loss=False,
            **options,
        )

    def compile_reference(
        self, subject: KerasModel, mode: str | None, densified: Callable[[], None] = lambda: None
    ) -> None:
        """The reference and its twin are both compiled here, so that they take the same step."""
        self.compile(subject.model, subject, mode)
        if self.dense_gradients:
            for optimizer in optimizers.optimizers_of(subject.model).values():
                backends.current().densify(optimizer, densified)

    def _stays_compiled(self, model: keras.Model) -> bool:
        """Only the case knows the arguments of a `compile` that the model's author wrote."""
        if not (model.compiled and train_step.overrides(model, "compile")):
            return False
        try:
            inspect.signature(model.compile).bind(
                optimizer=None, loss=None, loss_weights=None, auto_scale_loss=False
            )
        except TypeError:
            return True
        return self.own_step is not None

    def _optimizer(self, own: Any, model: keras.Model) -> keras.optimizers.Optimizer:
        if own is None and self.job.optimizer == "sgd":
            optimizer = keras.optimizers.SGD(self.rate)
        else:
            optimizer = keras.optimizers.get(self.job.optimizer if own is None else own)
        if optimizer.built:
            optimizer = type(optimizer).from_config(optimizer.get_config())
        if self.accumulate > 1:
            optimizer.gradient_accumulation_steps = self.accumulate
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        half = any(layer.compute_dtype == "float16" for layer in private.all_layers(model))
        return keras.optimizers.LossScaleOptimizer(optimizer) if half and not scaled else optimizer


def loss_of(subject: KerasModel) -> Any:
    """Mean squared error against random targets, unless there is one: its cotangent is random."""
    if subject.loss is not None:
        return subject.loss
    return getattr(subject.model, "loss", None) or "mean_squared_error"


def assign(variables: Mapping[Key, keras.Variable], values: GivenState) -> None:
    for key, variable in variables.items():
        if key in values:
            # A copy, since a backend may keep the buffer and later write to it.
            variable.assign(np.array(values[key], dtype=variable.dtype))
            spill.release()


def size_in_bytes(variable: keras.Variable) -> int:
    return math.prod(variable.shape) * np.dtype(variable.dtype).itemsize


def large_ones(variables: Mapping[Name, keras.Variable]) -> dict[Name, keras.Variable]:
    """Those that are worth freeing while they are not in use."""
    sizes = {
        key: size_in_bytes(each)
        for key, each in variables.items()
        if keras.backend.is_float_dtype(each.dtype)
    }
    return {key: variables[key] for key in spill.worth_freeing(sizes)}


def _to_float64(model: keras.Model) -> None:
    """A loaded model, and any layer with its own `dtype=`, takes no notice of the global policy."""
    for layer in private.all_layers(model):
        if layer.compute_dtype != "float64" and not layer.quantization_mode:
            layer.dtype_policy = "float64"
    for variable in model.weights:
        if keras.backend.is_float_dtype(variable.dtype) and variable.dtype != "float64":
            private.recast(variable, "float64")
