"""Builds a job's subject from its source."""

import contextlib
import importlib
import itertools
import pickle
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from parity.core.errors import CaseError, UsageError
from parity.core.jobs import Job, Source
from parity.core.subject import Subject, as_subject, kinds_in_words
from parity.frameworks.keras import lazy
from parity.loop.shortening import shortened
from parity.processes.modules import forget_users_modules
from parity.processes.packing import cannot_travel


def import_file(path: Path) -> ModuleType:
    """Run a case file afresh, as a script is run: its folder comes first on the path.

    In a package it may use relative imports too.
    """
    forget_users_modules(beside=path)
    name = f"_parity_case_{zlib.crc32(bytes(path))}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    packages = list(
        itertools.takewhile(lambda each: (each / "__init__.py").is_file(), path.parents)
    )
    if packages:
        module.__package__ = ".".join(each.name for each in reversed(packages))
    roots = [str(each.parent) for each in (path, *packages[-1:])]
    sys.path[:] = dict.fromkeys([*roots, *sys.path])
    importlib.invalidate_caches()
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        text = error.msg if isinstance(error, SyntaxError) else str(error).strip().split("\n")[0]
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        raise UsageError(f"{path}, line {line}: it does not import: {kind}{text}") from None
    return module


def build_subject(
    job: Job,
    dtype: str | None = None,
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    weights: bool = True,
) -> Subject:
    """A new subject that shares nothing with earlier ones, and is the same in every process.

    Without `weights`, the caller will assign every variable, so a pretrained model's are not read.
    """
    dtype = dtype or job.dtype
    lazy.clear()
    with lazy.seeded(job.seed_for("build")), scope(), lazy.building(dtype):
        built = load(job.case.source, weights)
        if not (subject := as_subject(built)):
            found = type(built).__name__
            raise CaseError(f"{job.case.name} gave {found}; a subject is {kinds_in_words()}")
        return subject.completed(job, dtype)


def load(source: Source, weights: bool = True) -> object:
    """Whatever the case gives."""
    if source.kind == "pickle":
        try:
            given = pickle.loads(source.payload)
        except Exception as error:
            raise UsageError(cannot_travel(error)) from None
        return as_subject(given) or given()
    if source.kind == "hub":
        location = (
            str(shortened(source.location, source.layers)) if source.layers else source.location
        )
        if source.own_plan:
            from parity.frameworks.torch.hub_private import load_if_it_has_a_plan

            if (model := load_if_it_has_a_plan(location)) is not None:
                return model
        from parity.frameworks.keras import hub

        return hub.load(location, weights)
    if source.kind == "keras":
        from parity.frameworks.keras import saving

        return saving.load(source.location, source.safe_mode)
    function = getattr(import_file(Path(source.location)), source.function)
    pinned = {} if source.example is None else function.parity_case.examples[source.example]
    return function(**{**pinned, **source.arguments})
