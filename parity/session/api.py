"""`check` and `assert_parity`: one job, from Python."""

import atexit
import inspect
import os
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parity.core.cases import Declaration, Options
from parity.core.errors import UsageError
from parity.core.jobs import Case, Source
from parity.core.mesh import Mesh
from parity.core.results import Result
from parity.core.subject import as_subject, kinds_in_words
from parity.processes.packing import pack
from parity.session.executor import DEFAULT_TIMEOUT, Executor
from parity.session.selection import script_cases
from parity.session.selection.expand import jobs_for
from parity.session.selection.settings import Settings
from parity.subjects import Script, Subject

_executors: dict[str, Executor] = {}
_lock = threading.Lock()


def check(
    subject: Any,
    *,
    backend: str | None = None,
    engine: str | None = None,
    world_size: int | None = None,
    mesh: Mapping[str, int] | None = None,
    dtype: str = "float32",
    optimizer: str = "sgd",
    mode: str = "auto",
    steps: int = 2,
    accumulate: int = 1,
    seed: int = 0,
    device: str = "cpu",
    tf32: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    reference_backend: str = "jax",
    timeout: float = DEFAULT_TIMEOUT,
) -> Result:
    """Judge a subject, or what a function builds. The subject is never changed.

    It runs in a worker process, which stays warm for the next call. The backend is by default the
    case's own, else the one that Keras uses here, else the first installed. The other defaults are
    those of `parity run`. `mesh` gives sizes by axis name, in place of `world_size`. A `Script`
    takes only `steps`, `seed`, `device`, `atol`, `rtol` and `timeout` from here.

    Raises:
        UsageError: For a bad argument, or a subject that can't travel to a worker. Whatever the
            subject itself does, even a crash, is in the result's `status`.
    """
    given = as_subject(subject)
    case = _case_for(subject, given)
    options = case.options
    if is_script := script_cases.is_script(options):
        _refuse_for_a_script(
            backend=backend,
            engine=engine,
            world_size=world_size,
            mesh=mesh,
            dtype=dtype,
            optimizer=optimizer,
            mode=mode,
            accumulate=accumulate,
            tf32=tf32,
        )
    own_backend = backend or next(iter(options.backends), None)
    settings = Settings(
        backend=() if is_script else (own_backend or _backend_for(given),),
        engine=() if engine is None else (engine,),
        mesh=_mesh_for(world_size, mesh),
        dtype=(dtype,),
        optimizer=(optimizer,),
        mode=(mode,),
        steps=steps,
        accumulate=accumulate,
        seed=seed,
        device=device,
        tf32=tf32,
        atol=atol,
        rtol=rtol,
        reference_backend=reference_backend,
    )
    if given and given.engine_name:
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


def _refuse_for_a_script(**arguments: object) -> None:
    for name, value in arguments.items():
        if value != inspect.signature(check).parameters[name].default:
            raise UsageError(
                f"check takes no {name}= for a Script: its commands and its own options decide that"
            )


def _mesh_for(world_size: int | None, sizes: Mapping[str, int] | None) -> tuple[Mesh, ...]:
    if sizes is None:
        return () if world_size is None else (Mesh.of_size(world_size),)
    mesh = Mesh.named(sizes)
    if world_size not in (None, mesh.size):
        raise UsageError(f"the mesh {mesh} has {mesh.size} ranks, but world_size is {world_size}")
    return (mesh,)


def _backend_for(subject: Subject | None) -> str:
    installed = Settings().backends
    if own := subject and subject.default_backend(installed):
        return own
    keras = sys.modules.get("keras")
    return keras.backend.backend() if keras else installed[0]


def _case_for(subject: Any, given: Subject | None) -> Case:
    source = Source("pickle")
    if given:
        name = given.title
    elif callable(subject) and not hasattr(subject, "forward"):
        name = getattr(subject, "__name__", "subject")
        if file := _file_of(subject):
            source = Source("pickle", file, name)
    else:
        raise UsageError(
            f"{type(subject).__name__} is no subject: pass {kinds_in_words()}, or a function "
            "that returns one"
        )
    declared = getattr(subject, "parity_case", None) or Declaration(name, Options(), (), {})
    file = os.path.basename(source.location)
    source = replace(source, payload=pack(subject))
    options = declared.options
    if isinstance(given, Script) or (
        not given and script_cases.credentials_if_script(subject, {}, options)
    ):
        options = script_cases.for_a_script(name, options)
    return Case(file, name, name, declared.op, source, options)


def _file_of(function: Any) -> str | None:
    """The file from which `parity run` could import it, if there is one."""
    if not inspect.isfunction(function) or function.__module__ == "__main__":
        return None
    file = function.__code__.co_filename
    named = function.__globals__.get(function.__name__) is function
    return os.path.abspath(file) if named and os.path.isfile(file) else None


@atexit.register
def _close() -> None:
    for executor in _executors.values():
        executor.close()
