"""Subjects that are plain functions of named tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from parity.core.errors import UsageError
from parity.core.mesh import Mesh
from parity.core.subject import Subject


@dataclass(frozen=True)
class Pair(Subject):
    """Two functions of the same tensors: `reference(t)` and `candidate(t, world)`."""

    tensors: Mapping[str, Any]
    reference: Callable[..., Mapping[str, Any]]
    candidate: Callable[..., Mapping[str, Any]]

    experiment_class = "parity.subjects.functions.pair:PairExperiment"
    engine_name = "pair"
    fixed_axes: ClassVar = {"optimizer": "none", "steps": 1, "accumulate": 1}

    def default_backend(self, installed: tuple[str, ...]) -> str:
        if len(installed) > 1:
            raise UsageError("a Pair is written for one framework: say which, with backend=")
        return installed[0]


@dataclass(frozen=True)
class Derivatives(Subject):
    """A hand-written JVP and VJP of `f`, against autodiff."""

    f: Callable[..., Any]
    tensors: Mapping[str, Any]
    jvp: Callable[..., Any] | None = None
    vjp: Callable[..., Any] | None = None
    wrt: Sequence[str] | None = None
    """The tensors to differentiate by."""

    experiment_class = "parity.subjects.functions.derivatives:DerivativesExperiment"
    engine_name = "derivatives"
    fixed_axes: ClassVar = {"optimizer": "none", "steps": 1, "accumulate": 1, "mesh": Mesh((1,))}
