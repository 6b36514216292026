"""What an adapter says about its engine. Reading it imports no framework."""

import pkgutil
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from parity.core.axes import BACKENDS, one_of
from parity.core.errors import CaseError, Skip, UsageError
from parity.core.jobs import Job
from parity.core.mesh import Mesh
from parity.core.records import Divergence
from parity.core.sides import Candidate

Recipe = Any
"""A `parity.subjects.keras.recipe.Recipe`, which can't be imported without Keras."""


@dataclass(frozen=True)
class Engine:
    """A way of running a Keras model, to be judged against one device. See `wrapping`."""

    name: str
    candidate: Callable[[Recipe], AbstractContextManager[Candidate]]
    """Builds the recipe's model under the engine, at `recipe.job.world_size`."""
    backends: tuple[str, ...] = BACKENDS
    ranks: bool = True
    """False if the world size means nothing to it. Its jobs then have world size 1."""
    reproduces_draws: bool = False
    """Whether random layers draw what they draw on one device. If not, they are switched off."""
    dense_gradients: bool = False
    """Whether it makes sparse gradients dense before the optimizer. The reference then does too."""
    checkpoints: bool = False
    """Whether its candidate can `save`, and `restore` at another world size."""
    cannot_compile: tuple[str, ...] = ()
    """The backends on which it has no compiled mode. A job that asks for one is a skip."""
    mode: str | None = None
    """The reference's mode, for an engine that is itself about modes."""
    splits_batch: bool = False
    """Whether each rank takes a share of the batch. The default batch then grows to divide."""
    other_backend: bool = False
    """Whether the reference runs on the job's `reference_backend`."""
    explain: Callable[[Recipe, Any, Divergence], str] | None = None
    """Given the reference's model and a failure, a sentence for the message, or nothing."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.-]*", self.name):
            raise UsageError(f"an engine's name takes letters, digits and -_., not {self.name!r}")
        backends = (self.backends,) if isinstance(self.backends, str) else self.backends
        checked = tuple(one_of("backend", each, BACKENDS) for each in backends)
        object.__setattr__(self, "backends", checked)

    @classmethod
    def wrapping(
        cls, name: str, wrap: Callable[[Any, int], Any], *, shards: bool = True, **facts: Any
    ) -> "Engine":
        """An engine from `wrap(model, world_size)`, which returns a Keras model.

        `wrap` gets a fresh model, not yet compiled. It may return that model, one that holds it,
        or a copy with the same layer names and values. On torch it runs on every rank.

        Args:
            shards: Whether it stores weights in shards, which `placement` then has to prove.
            **facts: Other fields of `Engine`, such as `backends`.
        """
        if not callable(wrap):
            raise UsageError(f"engine {name}: wrap must be a function of (model, world_size)")
        return cls(name, Wrapping(wrap, shards and facts.get("ranks", True)), **facts)

    def applies(self, backend: str, reference_backend: str) -> bool:
        against_itself = self.other_backend and backend == reference_backend
        return backend in self.backends and not against_itself

    def settle(self, job: Job) -> Job | None:
        """The job as this engine can run it; None if it is no job for this engine."""
        if not self.applies(job.backend, job.reference_backend):
            return None
        if job.mode == "compiled" and job.backend in self.cannot_compile:
            raise Skip(f"{self.name} has no compiled mode on {job.backend}")
        if not self.ranks:
            return replace(job, mesh=Mesh((1,)))
        names = job.mesh.names
        if len(names) > 1 or (names and (names == ("data",)) != self.splits_batch):
            axis = "data" if self.splits_batch else "model"
            refusal = CaseError if job.mesh in job.case.options.meshes else Skip
            raise refusal(f"{self.name} runs on one {axis} axis, and not on the mesh {job.mesh}")
        return job


@dataclass(frozen=True)
class Wrapping:
    wrap: Callable[[Any, int], Any]
    shards: bool

    def __call__(self, recipe: Recipe) -> AbstractContextManager[Candidate]:
        return pkgutil.resolve_name("parity.adapters.wrapping:candidate")(recipe)
