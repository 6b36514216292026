"""What an adapter says about its engine. Reading it imports no framework."""

import inspect
import math
import pkgutil
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from parity.core.axes import BACKENDS, one_of
from parity.core.errors import Skip, UsageError
from parity.core.jobs import Job
from parity.core.mesh import BATCH_AXES, Mesh
from parity.core.records import Divergence
from parity.core.sides import Candidate
from parity.subjects.keras import meshes

Recipe = Any
"""A `parity.subjects.keras.recipe.Recipe`, which can't be imported without Keras."""


@dataclass(frozen=True)
class Engine:
    """A way of running a Keras model, to be judged against one device. See `wrapping`."""

    name: str
    candidate: Callable[[Recipe], AbstractContextManager[Candidate]]
    """Builds the recipe's model under the engine, on `recipe.job.mesh`."""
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
    any_mesh: tuple[str, ...] = ()
    """The backends on which it takes any named mesh. On the others it has one axis."""
    runs_own_steps: bool = False
    """Whether it can train a model that is defined by its `train_step`. If not, that is a skip."""
    exact: bool = False
    """Whether it promises one device's outputs bit for bit. Any gap in `forward` then fails."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"\w[\w.-]*", self.name):
            raise UsageError(f"an engine's name takes letters, digits and -_., not {self.name!r}")
        backends = (self.backends,) if isinstance(self.backends, str) else self.backends
        checked = tuple(one_of("backend", each, BACKENDS) for each in backends)
        object.__setattr__(self, "backends", checked)

    @classmethod
    def wrapping(
        cls, name: str, wrap: Callable[..., Any], *, shards: bool = True, **facts: Any
    ) -> "Engine":
        """An engine from `wrap(model, world_size)`, which returns a Keras model.

        `wrap` gets a fresh model, not yet compiled. It may return that model, one that holds it,
        or a copy with the same layer names and values. On torch it runs on every rank. If it has a
        parameter `mesh`, it gets the size of each axis by name, and so runs on any mesh.

        Args:
            shards: Whether it stores weights in shards, which `placement` then has to prove.
            **facts: Other fields of `Engine`, such as `backends`.
        """
        if not callable(wrap):
            raise UsageError(f"engine {name}: wrap must be a function of (model, world_size)")
        wrapping = Wrapping(wrap, shards and facts.get("ranks", True))
        if wrapping.takes_mesh:
            facts.setdefault("any_mesh", BACKENDS)
        return cls(name, wrapping, **facts)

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
        if set(BATCH_AXES) <= set(names):
            message = f"`data` and `batch` are one axis to Keras, and the mesh {job.mesh} has both"
            raise meshes.refusal(job, message)
        if job.backend in self.any_mesh or not names:
            return job
        if len(names) > 1 or (names[0] in BATCH_AXES) != self.splits_batch:
            raise meshes.refusal(job, self._has_one_axis(job))
        return job

    def axes(self, mesh: Mesh) -> dict[str, int]:
        """The size of each axis by name, even for a plain world size."""
        return mesh.sizes if mesh.names else {self._own_axis: mesh.size}

    def batch_shares(self, mesh: Mesh) -> int:
        return meshes.batch_shares(Mesh.named(self.axes(mesh)))

    @property
    def _own_axis(self) -> str:
        return "data" if self.splits_batch else "model"

    def _has_one_axis(self, job: Job) -> str:
        where = f" on {job.backend}" if self.any_mesh else ""
        said = (
            f"{self.name} runs on one {self._own_axis} axis{where}, and not on the mesh {job.mesh}"
        )
        if isinstance(self.candidate, Wrapping) and not self.candidate.takes_mesh:
            return f"{said}: give its function a parameter `mesh`"
        return said


@dataclass(frozen=True)
class Wrapping:
    wrap: Callable[..., Any]
    shards: bool

    @property
    def takes_mesh(self) -> bool:
        try:
            return "mesh" in list(inspect.signature(self.wrap).parameters)[2:]
        except ValueError:  # a built-in function may have no signature
            return False

    def wrapped(self, model: object, axes: dict[str, int]) -> object:
        mesh = {"mesh": axes} if self.takes_mesh else {}
        return self.wrap(model, math.prod(axes.values()), **mesh)

    def __call__(self, recipe: Recipe) -> AbstractContextManager[Candidate]:
        return pkgutil.resolve_name("parity.adapters.wrapping:candidate")(recipe)
