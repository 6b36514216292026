"""What every kind of subject has. A new kind is a subclass, and needs no change elsewhere."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from parity.core.jobs import Job
from parity.core.sides import Experiment

KINDS: list[type["Subject"]] = []


class Subject:
    """Plain data, which imports no framework until a worker runs it."""

    experiment_class: ClassVar[str]
    """`module:name` of what makes an `Experiment` from `(job, subject)`."""
    engine_name: ClassVar[str] = ""
    """What stands on the engine axis, for a kind that brings its own candidate."""
    fixed_axes: ClassVar[Mapping[str, Any]] = {}
    """The fields of a job that mean nothing to this kind, and their values."""

    def __init_subclass__(cls) -> None:
        if "experiment_class" in vars(cls):
            KINDS.append(cls)

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        """A subject of this kind for something else that a case may return."""
        return None

    @classmethod
    def with_own_axes(cls, job: Job) -> Job:
        return replace(
            job, engine=cls.engine_name, engine_name="", own_engine=True, **cls.fixed_axes
        )

    @property
    def title(self) -> str:
        """The name of a case that is nothing but this subject."""
        return type(self).__name__

    def default_backend(self, installed: tuple[str, ...]) -> str | None:
        """For `check`. None leaves the choice to it."""
        return None

    def completed(self, job: Job, dtype: str) -> Self:
        """Finish building, still under the case's seed and dtype policy."""
        return self

    def settle(self, job: Job) -> Job | None:
        """The job with the axes that this subject decides; None if the others don't apply to it."""
        return self.with_own_axes(job)

    def experiment(self, job: Job) -> Experiment:
        return pkgutil.resolve_name(self.experiment_class)(job, self)


def as_subject(value: object) -> Subject | None:
    if isinstance(value, Subject):
        return value
    return next(filter(None, (kind.adopt(value) for kind in KINDS)), None)


def kind_with_engine(name: str) -> type[Subject] | None:
    return next((kind for kind in KINDS if name and kind.engine_name == name), None)


def kinds_in_words() -> str:
    *others, last = sorted(kind.__name__ for kind in KINDS)
    return f"a Keras model, or a parity.{', '.join(others)} or {last}"
