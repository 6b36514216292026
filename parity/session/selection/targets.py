"""Turns targets into cases. Case files are imported in a worker, never here."""

import contextlib
import inspect
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.core.axes import NO_FRAMEWORK, one_of
from parity.core.cases import Declaration, Options
from parity.core.errors import Skip, UsageError
from parity.core.files.text import require_file
from parity.core.jobs import Case, Source
from parity.processes import hygiene
from parity.processes.worker import WorkerError
from parity.session.executor import Executor
from parity.session.selection import script_cases
from parity.session.selection.settings import Settings
from pytest_parity.discovery import case_files

_PACKAGE = Path(__file__).resolve().parents[2]
CATALOGUE = next(
    each for each in (_PACKAGE / "catalogue", _PACKAGE.parent / "cases") if each.is_dir()
)
"""Inside the package in a wheel, and beside it in a checkout."""


def cases_of(
    targets: Sequence[str], executor: Executor, backend: str | None, safe_mode: bool = True
) -> list[Case]:
    """Every pinned case of the targets, once each."""
    # A mistyped target is reported before any worker has started.
    found = [each for target in targets for each in _resolve(target, safe_mode)]
    cases: dict[tuple[str, str], Case] = {}
    for each in found:
        for case in [each] if isinstance(each, Case) else cases_in(*each, executor, backend):
            cases.setdefault((case.source.location, case.label), case)
    if not cases:
        raise UsageError(f"{targets[0]}: no function there is marked @parity.case")
    return _told_apart(list(cases.values()))


def cases_in(
    path: Path, function: str | None, executor: Executor, backend: str | None
) -> list[Case]:
    if scripts := _only_scripts_in(path, function, executor.timeout, must=backend is None):
        return scripts
    backend = backend or Settings().backends[0]
    try:
        return executor.call(backend, hygiene.run, hygiene.context(), _list_cases, path, function)
    except Skip:  # as its job will be, with the reason
        return [Case(path.name, path.stem, path.stem, path.stem, Source("function", str(path)))]
    except WorkerError as error:
        cause = error.details.strip().rpartition("\n")[2]
        raise UsageError(f"{path}: it does not import: {error.summary} ({cause})") from None


def _only_scripts_in(path: Path, function: str | None, timeout: float, must: bool) -> list[Case]:
    """Empty if the file has other cases too, or does not import. Unless it `must` be listed
    here, a worker with a framework then tries, and tells what is wrong."""
    if not script_cases.may_need_no_framework(path):
        return []
    from parity.session.script_jobs import as_the_caller

    with contextlib.closing(Executor(timeout)) as executor:
        try:
            cases = executor.call(
                NO_FRAMEWORK, as_the_caller, hygiene.context(), _list_cases, path, function
            )
        except (Skip, WorkerError, UsageError) as error:
            if must and isinstance(error, UsageError):
                raise
            return []
    return cases if all(script_cases.is_script(each.options) for each in cases) else []


def label(name: str, arguments: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"({','.join(map(text, value))})"
        return re.sub(r" at 0x\w+", "", str(getattr(value, "__name__", value)))

    pairs = ",".join(f"{key}={text(value)}" for key, value in arguments.items())
    return f"{name}[{pairs}]" if pairs else name


def _resolve(target: str, safe_mode: bool) -> Iterator[Case | tuple[Path, str | None]]:
    if target.startswith("hf://"):
        if not re.fullmatch(r"hf://[^/\s]+/[^/\s]+", target):
            raise UsageError(f"{target}: a model on the hub is named hf://owner/name")
        name = target.removeprefix("hf://")
        yield Case("", name, name, name, Source("hub", target))
        return
    file, _, function = target.rpartition(":")
    if os.path.exists(target) or not file.endswith(".py"):
        file, function = target, ""
    path = Path(os.path.abspath(file))
    if path.is_dir():
        yield from ((each, None) for each in case_files(path))
        return
    require_file(Path(file))
    if path.suffix == ".py":
        yield path, function or None
    elif path.suffix == ".keras":
        if not zipfile.is_zipfile(path):
            raise UsageError(f"{file}: it is not a .keras file, or it is cut short")
        source = Source("keras", str(path), safe_mode=safe_mode)
        yield Case("", path.stem, path.name, path.stem, source)
    else:
        raise UsageError(
            f"{file}: a target is a case file or folder, a .keras file, file.py:function, or "
            "hf://owner/name"
        )


def _told_apart(cases: list[Case]) -> list[Case]:
    """Ids hold a file's bare name, unless two files have the same one."""
    places = defaultdict(set)
    for case in cases:
        places[case.file or case.label].add(case.source.location)

    def qualified(case: Case) -> Case:
        if len(namesakes := places[case.file or case.label]) == 1:
            return case
        name = os.path.relpath(case.source.location, os.path.commonpath(list(namesakes)))
        return replace(case, file=name) if case.file else replace(case, label=name)

    return [qualified(case) for case in cases]


def _list_cases(path: Path, wanted: str | None) -> list[Case]:
    from parity.loop.loading import import_file

    module = import_file(path)
    functions = {name: each for name, each in vars(module).items() if inspect.isfunction(each)}
    if wanted:
        names = [one_of(f"function in {path.name}", wanted, functions)]
    else:
        # One that is imported from another case file runs as that file's.
        names = [
            name
            for name, each in functions.items()
            if hasattr(each, "parity_case")
            and (each.__globals__ is vars(module) or each.__globals__.get(name) is not each)
        ]
    return [case for name in names for case in _pinned(path, name, functions[name])]


def _pinned(path: Path, name: str, function: Any) -> Iterator[Case]:
    declared = getattr(function, "parity_case", None) or Declaration(name, Options(), (), {})
    labels: list[str] = []
    for example, arguments in [(None, {}), *enumerate(declared.examples)]:
        text, options = label(name, arguments), declared.options
        if credentials := script_cases.credentials_if_script(function, arguments, options):
            text, options = credentials.in_text(text), script_cases.for_a_script(name, options)
        labels.append(text)
        if labels.count(text) > 1:
            text += f"~{labels.count(text)}"
        source = Source("function", str(path), name, example)
        yield Case(path.name, name, text, declared.op, source, options)
