"""`cross-backend`: the job's backend, against a reference in a worker of another backend."""

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from parity import axes
from parity.errors import Skip
from parity.keras_models import private
from parity.keras_models.recipe import Recipe
from parity.keras_models.reference import KerasReference, Twin
from parity.keras_models.side import KerasSide
from parity.results import Divergence
from parity.running.remote import Remote
from parity.running.sides import Batch, Candidate, Observation, State
from parity.trace import Trace
from parity.workers import hygiene
from parity.workers.process import RaisedError, Worker, WorkerError
from parity.workers.serve import clock_stopped


class _Portable(KerasSide):
    """Leaves out the differences between backends that are none in what is computed."""

    def state(self) -> State:
        """Each backend counts steps in an integer type of its own."""
        state = super().state()
        counters = {n: v.astype(np.int64) for n, v in state.slots.items() if v.dtype.kind in "iu"}
        return replace(state, slots=state.slots | counters)

    def observe(self, batch: Batch) -> Observation:
        """Where the loss doesn't depend on a tensor, jax gives zeros and the others None."""
        observation = super().observe(batch)
        for key, value in observation.trace.items():
            if key.check == "gradient" and value is None:
                like = self.weights.get(key.name)
                like = batch[key.name.removeprefix("input:")] if like is None else like
                observation.trace[key] = np.zeros(tuple(like.shape), like.dtype)
        return observation


class _Candidate(_Portable):
    def remarks(self) -> tuple[list[str], list[str]]:
        return [], [f"The reference runs on {self.recipe.job.reference_backend}."]


class _Reference(_Portable, KerasReference):
    pass


class _Twin(_Portable, Twin):
    pass


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    return contextlib.nullcontext(_Candidate(recipe, _compiled(recipe)))


def explain(recipe: Recipe, model: keras.Model, failure: Divergence) -> str:
    job = recipe.job
    tables = [
        layer.name
        for layer in private.all_layers(model)
        if isinstance(layer, keras.layers.Embedding) and layer.name in failure.tensor.split("/")
    ]
    sparse = "tensorflow" in (job.backend, job.reference_backend)
    if not (tables and sparse and failure.direction == "optimizer"):
        return ""
    return (
        f"On tensorflow the gradient of {tables[0]} is sparse, and Keras' optimizers don't first "
        "add up the rows of an id that repeats."
    )


def _compiled(recipe: Recipe) -> keras.Model:
    subject = recipe.build()
    recipe.compile(subject.model, subject)
    return subject.model


class _Sides:
    """In the other worker: the reference and its twin. The floors come from that backend alone."""

    def __init__(self, recipe: Recipe) -> None:
        self._sides: dict[str, Any] = {"reference": _Reference(recipe, _compiled(recipe))}

    def add_twin(self, recipe: Recipe) -> None:
        self._sides["twin"] = _Twin(recipe)

    def ask(self, side: str, name: str, *args: Any) -> Any:
        found = getattr(self._sides[side], name)
        return found(*args) if callable(found) else found


class _Elsewhere:
    """One of `_Sides`, seen from the job's worker."""

    def __init__(self, remote: Remote, side: str) -> None:
        self._remote, self._side = remote, side
        self.adaptive: bool = remote.first("ask", "reference", "adaptive")
        self.scales_loss: bool = remote.first("ask", "reference", "scales_loss")

    def state(self) -> State:
        return self._ask("state")

    def observe(self, batch: Batch) -> Observation:
        return self._ask("observe", batch)

    def probe(self, batch: Batch) -> Observation:
        return self._ask("probe", batch)

    def step(self, batch: Batch) -> Trace:
        return self._ask("step", batch)

    def load(self, state: State) -> None:
        self._ask("load", state)

    def unload(self) -> None:
        self._ask("unload")

    def apply(self, gradients: Mapping[str, np.ndarray | None]) -> None:
        self._ask("apply", gradients)

    def _ask(self, name: str, *args: Any) -> Any:
        return self._remote.first("ask", self._side, name, *args)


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
        return not worker.worn_out()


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
