"""A Keras model as a subject: building it, feeding it, and running it through an engine."""

from dataclasses import dataclass, replace
from typing import Any, Self

from parity.core.errors import CaseError
from parity.core.files.layout import read_layout
from parity.core.jobs import Job
from parity.core.subject import Subject
from parity.frameworks.keras import lazy
from parity.subjects.keras.registry import engine_named


@dataclass(frozen=True)
class KerasModel(Subject):
    """A Keras model, run through `--engine`. The harness supplies whatever is left out.

    Attributes:
        x: The inputs, as the model takes them; else they are drawn from its signature.
        y: The targets; else they are drawn to suit the loss, if the model's step takes any.
        loss: As for `compile`; else the compiled model's, else mean squared error.
        optimizer: A Keras optimizer or its name. It overrides `--optimizer`.
        layout: Weight-name patterns to lists of axes, or a `LayoutMap`. For
            `keras-model-parallel` also a function of a `DeviceMesh`, such as `get_layout_map`.
        sample_weight: As for `train_on_batch`.
        batch_size: Of drawn inputs.
    """

    model: Any
    x: Any = None
    y: Any = None
    loss: Any = None
    optimizer: Any = None
    layout: Any = None
    sample_weight: Any = None
    batch_size: int = 8

    experiment_class = "parity.subjects.keras.experiment:KerasExperiment"

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        return cls(value) if lazy.is_model(value) else None

    @property
    def title(self) -> str:
        return self.model.name if lazy.is_model(self.model) else super().title

    @property
    def optimizer_name(self) -> str | None:
        """Of the subject's own optimizer, if it has one."""
        own = self._own_optimizer
        return (
            None if own is None else (own if isinstance(own, str) else type(own).__name__).lower()
        )

    @property
    def _own_optimizer(self) -> object:
        own = self.optimizer or lazy.main_optimizer(self.model)
        return getattr(own, "inner_optimizer", own)

    def completed(self, job: Job, dtype: str) -> Self:
        if not lazy.is_model(self.model):
            raise CaseError(
                f"parity.KerasModel takes a keras.Model, not {type(self.model).__name__}"
            )
        from parity.subjects.keras.specs import finish_building

        finish_building(self.model, self.x, self.y, dtype)
        return self if job.layout is None else replace(self, layout=read_layout(job.layout))

    def settle(self, job: Job) -> Job | None:
        if job.own_engine:
            raise CaseError(f"a Keras model can't run through engine={job.engine!r}")
        job = replace(job, optimizer=self.optimizer_name or job.optimizer)
        # An optimizer that accumulates gradients must get to step.
        accumulated = getattr(self._own_optimizer, "gradient_accumulation_steps", None) or 1
        if job.steps == Job.steps:
            job = replace(job, steps=max(job.steps, accumulated))
        return engine_named(job.engine).settle(job)
