"""A reference, and its twin, in a worker of another backend."""

import functools
import inspect
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from parity.core import axes
from parity.core.errors import Skip
from parity.core.sides import Batch, Observation, State
from parity.launch.remote import Remote
from parity.processes import hygiene
from parity.processes.parent import clock_stopped
from parity.processes.worker import RaisedError, Worker, WorkerError
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.reference import KerasReference, Twin
from parity.subjects.keras.side import KerasSide


class Portable(KerasSide):
    """Leaves out the differences between backends that are none in what is computed."""

    def state(self) -> State:
        """Each backend counts steps in an integer type of its own."""
        return {
            key: each.astype(np.int64) if key.role == "slot" and each.dtype.kind in "iu" else each
            for key, each in self._read(self.variables).items()
        }

    def observe(self, batch: Batch) -> Observation[np.ndarray | None]:
        """Where the loss doesn't depend on a tensor, jax gives zeros and the others None."""
        observation = super().observe(batch)
        trace = dict(observation.trace)
        for key in [key for key, value in trace.items() if value is None]:
            like = batch[key.part] if key.role == "input" else self.weights[key.owner]
            trace[key] = np.zeros(tuple(like.shape), like.dtype)
        return replace(observation, trace=trace)


class _Reference(Portable, KerasReference):
    pass


class _Twin(Portable, Twin):
    pass


def compiled_model(recipe: Recipe) -> keras.Model:
    subject = recipe.build()
    recipe.compile(subject.model, subject)
    return subject.model


class _Sides:
    """In the other worker: the reference and its twin. The floors come from that backend alone."""

    def __init__(self, recipe: Recipe) -> None:
        self._sides: dict[str, Any] = {"reference": _Reference(recipe, compiled_model(recipe))}

    def add_twin(self, recipe: Recipe) -> None:
        self._sides["twin"] = _Twin(recipe)

    def ask(self, side: str, name: str, *args: Any) -> Any:
        found = getattr(self._sides[side], name)
        return found(*args) if callable(found) else found


class _Elsewhere:
    """One of `_Sides`, seen from the job's worker. Each call of a method is sent there."""

    def __init__(self, remote: Remote, side: str) -> None:
        self._remote, self._side = remote, side
        self.adaptive: bool = remote.first("ask", "reference", "adaptive")
        self.scales_loss: bool = remote.first("ask", "reference", "scales_loss")

    def __getattr__(self, name: str) -> Any:
        if not inspect.isfunction(getattr(_Reference, name, None)):
            raise AttributeError(name)
        return functools.partial(self._remote.first, "ask", self._side, name)


class _Host:
    """The other backend's worker. It stays warm, and holds a job's sides until the next job."""

    remote: Remote

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def open(self, recipe: Recipe) -> None:
        backend = recipe.job.reference_backend
        if self._worker and not (self._worker.backend == backend and self._cleared(self._worker)):
            self._worker.stop()
            self._worker = None
        if self._worker is None:
            with clock_stopped():
                self._worker = Worker(backend, f"{backend} reference")
                self._worker.wait_until_ready()
        self._worker.call(hygiene.begin, hygiene.context())
        self.remote = Remote([self._worker], _Sides, recipe)

    def _cleared(self, worker: Worker) -> bool:
        """Whether the worker is fit for another job."""
        try:
            worker.call(hygiene.end)
        except WorkerError:
            return False
        return not (worker.worn_out() or worker.outdated())


_host = _Host()


def reference(recipe: Recipe) -> _Elsewhere:
    job = recipe.job
    backend, named = job.reference_backend, job.case.options.backends
    if backend not in axes.installed_backends():
        raise Skip(f"the reference backend {axes.not_installed(backend)}")
    try:
        _host.open(recipe)
    except RaisedError as error:
        if named and backend not in named and not job.case.options.engines:
            raise Skip(f"the case is for {', '.join(named)} only ({error.summary})") from None
        raise
    return _Elsewhere(_host.remote, "reference")


def twin(recipe: Recipe) -> _Elsewhere:
    _host.remote.first("add_twin", recipe)
    return _Elsewhere(_host.remote, "twin")
