"""`check` and `assert_parity`: one job, from Python."""

import atexit
import inspect
import os
import sys
import threading
from dataclasses import replace
from typing import Any

from parity.cases import Declaration, Options
from parity.errors import UsageError
from parity.jobs import Case, Source
from parity.results import Result
from parity.selection.expand import jobs_for
from parity.selection.settings import Settings
from parity.subjects import Derivatives, KerasModel, Pair, Subject, TorchModule
from parity.workers.executor import DEFAULT_TIMEOUT, Executor
from parity.workers.packing import pack

_executors: dict[str, Executor] = {}
_lock = threading.Lock()


def check(
    subject: Any,
    *,
    backend: str | None = None,
    engine: str | None = None,
    world_size: int | None = None,
    dtype: str = "float32",
    optimizer: str = "sgd",
    mode: str = "auto",
    steps: int = 2,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    reference_backend: str = "jax",
    timeout: float = DEFAULT_TIMEOUT,
) -> Result:
    """Judge a subject, or what a function builds. The subject is never changed.

    It runs in a worker process, which stays warm for the next call. The backend is by default the
    case's own, else the one that Keras uses here, else the first installed. The other defaults are
    those of `parity run`.

    Raises:
        UsageError: For a bad argument, or a subject that can't travel to a worker. Whatever the
            subject itself does, even a crash, is in the result's `status`.
    """
    case = _case_for(subject)
    options = case.options
    settings = Settings(
        backend=(backend or next(iter(options.backends), None) or _backend_for(subject),),
        engine=() if engine is None else (engine,),
        world_size=() if world_size is None else (world_size,),
        dtype=(dtype,),
        optimizer=(optimizer,),
        mode=(mode,),
        steps=steps,
        seed=seed,
        atol=atol,
        rtol=rtol,
        reference_backend=reference_backend,
    )
    if isinstance(subject, TorchModule | Pair | Derivatives):
        case = replace(case, options=replace(options, backends=settings.backend))
    result = None
    with _lock:
        for job in jobs_for([case], settings)[:1]:
            executor = _executors.setdefault(job.backend, Executor())
            executor.timeout = timeout
            result = executor.run(job)
    if result is None:
        through = f" through engine {engine}" if engine else ""
        raise UsageError(f"{case.name} can't run on {settings.backend[0]}{through}")
    return result


def assert_parity(subject: Any, **options: Any) -> Result:
    """As `check`, but raises `AssertionError` unless the status is `pass`."""
    __tracebackhide__ = True
    result = check(subject, **options)
    if result.status != "pass":
        raise AssertionError(str(result))
    return result


def _case_for(subject: Any) -> Case:
    keras = sys.modules.get("keras")
    model = subject.model if isinstance(subject, KerasModel) else subject
    source = Source("pickle")
    if keras and isinstance(model, keras.Model):
        name = model.name
    elif isinstance(subject, Subject):
        name = type(getattr(subject, "module", subject)).__name__
    elif callable(subject) and not hasattr(subject, "forward"):
        name = getattr(subject, "__name__", "subject")
        if file := _file_of(subject):
            source = Source("pickle", file, name)
    else:
        raise UsageError(
            f"{type(subject).__name__} is no subject: pass a Keras model, a parity.KerasModel, "
            "TorchModule, Pair or Derivatives, or a function that returns one"
        )
    declared = getattr(subject, "parity_case", None) or Declaration(name, Options(), (), {})
    file = os.path.basename(source.location)
    source = replace(source, payload=pack(subject))
    return Case(file, name, name, declared.op, source, declared.options)


def _file_of(function: Any) -> str | None:
    """The file from which `parity run` could import it, if there is one."""
    if not inspect.isfunction(function) or function.__module__ == "__main__":
        return None
    file = function.__code__.co_filename
    named = function.__globals__.get(function.__name__) is function
    return os.path.abspath(file) if named and os.path.isfile(file) else None


def _backend_for(subject: Any) -> str:
    backends = Settings().backends
    if isinstance(subject, TorchModule):
        return "torch"
    if isinstance(subject, Pair) and len(backends) > 1:
        raise UsageError("a Pair is written for one framework: say which, with backend=")
    keras = sys.modules.get("keras")
    return keras.backend.backend() if keras else backends[0]


@atexit.register
def _close() -> None:
    for executor in _executors.values():
        executor.close()
