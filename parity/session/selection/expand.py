"""Multiplies cases by axes, and thins the catalogue by a profile."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from parity.core import axes
from parity.core.errors import UsageError
from parity.core.jobs import Case, Job
from parity.core.mesh import DEFAULT_MESH, Mesh
from parity.core.subject import kind_with_engine
from parity.session.selection.keywords import matcher
from parity.session.selection.script_cases import is_script
from parity.session.selection.settings import Settings
from parity.subjects import Script
from parity.subjects.keras.registry import engine_label, engine_named

_DEFAULTS: dict[str, Any] = {
    "engine": "tensor-parallel",
    "mesh": DEFAULT_MESH,
    "dtype": axes.DTYPES[0],
    "optimizer": axes.OPTIMIZERS[0],
    "mode": axes.MODES[0],
}
_THOROUGH: list[dict[str, Any]] = [{"mesh": Mesh((4,)), "optimizer": "adam"}]
_FULL: list[dict[str, Any]] = [
    *({"mesh": Mesh((size,))} for size in (3, 4, 8)),
    *({"dtype": dtype} for dtype in axes.DTYPES[1:]),
    {"optimizer": "adam"},
    *({"mode": mode} for mode in axes.MODES[1:]),
]


def jobs_for(cases: Sequence[Case], settings: Settings) -> list[Job]:
    """For a user's own cases: every one runs."""
    return _distinct([job for case in cases for job in _product(case, settings, {})])


def catalogue_jobs(cases: Sequence[Case], settings: Settings) -> list[Job]:
    if settings.profile == "full":
        changes = [{}, *_FULL]
        return _distinct(
            [j for c in cases for each in changes for j in _product(c, settings, each)]
        )
    defaults = [case for case in cases if case.source.example is None]
    covered = {case.op for case in defaults if case.options.thorough}
    jobs: list[Job] = []
    for case in defaults:
        if case.options.thorough:
            jobs += [job for each in [{}, *_THOROUGH] for job in _product(case, settings, each)]
        elif case.op not in covered:
            covered.add(case.op)
            jobs += _product(case, settings, {}, checkpoint=False)
    return _distinct(jobs)


def matching(jobs: Sequence[Job], text: str) -> list[Job]:
    """`-k`: pytest's expressions, over `id` and `op`."""
    if not text.strip():
        return list(jobs)
    try:
        matches = matcher(text)
    except ValueError as error:
        # Part of an id, such as dense[units=13], is no expression, but it is clear what is meant.
        if literal := [job for job in jobs if text in job.id]:
            return literal
        raise UsageError(
            f"-k {text!r} is neither an expression nor part of an id: {error}"
        ) from None
    return [job for job in jobs if matches(f"{job.id}\n{job.case.op}")]


def _product(
    case: Case, settings: Settings, profile: dict[str, Any], checkpoint: bool = True
) -> Iterator[Job]:
    """The case's own axes come first, then the flags, then the profile."""
    options = case.options
    if settings.layers and case.source.kind != "hub":
        raise UsageError(f"--layers is for hf:// targets, and {case.id} is none")
    if is_script(options):
        yield Script.with_own_axes(Job(case, axes.NO_FRAMEWORK, **settings.run_options()))
        return
    if settings.layers:
        label = f"{case.label}[layers={settings.layers}]"
        case = replace(case, label=label, source=replace(case.source, layers=settings.layers))
    for_keras = settings.engine or settings.layout or settings.data
    if case.source.kind == "hub" and settings.backend == ("torch",) and not for_keras:
        case = replace(case, source=replace(case.source, own_plan=True))
    own: dict[str, tuple[Any, ...]] = {"engine": options.engines, "mesh": options.meshes}
    values = {}
    for axis, default in _DEFAULTS.items():
        asked, fixed = getattr(settings, axis), own.get(axis, ())
        both = tuple(each for each in fixed if each in asked)
        values[axis] = both or fixed or asked or (profile.get(axis, default),)
    backends = options.backends or settings.backends
    if settings.backend:
        backends = tuple(each for each in backends if each in settings.backend)

    for backend, *chosen in itertools.product(backends, *values.values()):
        point = dict(zip(values, chosen, strict=True))
        job = Job(
            case,
            backend,
            **point,
            **settings.run_options(),
            checkpoint=checkpoint,
            must_split=settings.profile != "full" or "mesh" not in profile,
        )
        if kind := kind_with_engine(job.engine):
            yield kind.with_own_axes(job)
            continue
        engine, job = engine_named(job.engine), replace(job, engine_name=engine_label(job.engine))
        # A case that names its backend may bring its own candidate: the worker will see.
        if options.backends and not options.engines:
            yield job
        elif engine.applies(backend, settings.reference_backend):
            yield job if engine.ranks else replace(job, mesh=Mesh((1,)))


def _distinct(jobs: list[Job]) -> list[Job]:
    first: dict[str, Job] = {}
    for job in jobs:
        first.setdefault(job.id, job)
    return list(first.values())
