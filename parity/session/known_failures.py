"""Known failures: faults in other people's code, each with a reason and the check it fails."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from parity.core import axes
from parity.core.errors import UsageError
from parity.core.files.text import read_toml
from parity.core.jobs import Case
from parity.core.mesh import Mesh
from parity.core.records import CHECKS, FAILING
from parity.core.results import Result

VERSION = 1
_AXES: dict[str, Sequence[Any] | None] = {
    "backend": axes.BACKENDS,
    "engine": None,
    "world_size": None,
    "mesh": None,
    "dtype": axes.DTYPES,
    "optimizer": None,
    "mode": axes.MODES,
}


@dataclass(frozen=True)
class KnownFailure:
    case: str
    """A case's name, its label, or its id with or without the axes; `*` stands for anything."""
    check: str
    """The first check that fails, or `error`, `crash` or `timeout`."""
    reason: str
    axes: dict[str, list[Any]]
    file: Path

    def names(self, *names: str) -> bool:
        pattern = "*".join(map(glob.escape, self.case.split("*")))
        return any(fnmatchcase(name, pattern) for name in names)

    def covers(self, case: Case, result: Result) -> bool:
        return self.names(*_names(case), result.id) and all(
            getattr(result, axis) in values for axis, values in self.axes.items()
        )


def read_known_failures(path: Path) -> list[KnownFailure]:
    table = read_toml(path)
    try:
        for key in table:
            axes.one_of("key", key, ("version", "failure"))
        if str(table.get("version", VERSION)) != str(VERSION):
            raise UsageError(f"it has version {table['version']!r}; this release reads {VERSION}")
        entries = table.get("failure", [])
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise UsageError("each entry begins with [[failure]]")
        return [
            _entry({**entry, "case": case}, number, path)
            for number, entry in enumerate(entries, 1)
            for case in _listed(entry.get("case") or None)
        ]
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def applied(known: Sequence[KnownFailure], case: Case, result: Result) -> Result:
    """An entry excuses the one failure that it describes; if that has gone, the entry must go."""
    entries = [entry for entry in known if entry.covers(case, result)]
    if not entries or result.status == "skip":
        return result
    found = result.first_divergence.check if result.first_divergence else result.status
    entry = next((each for each in entries if each.check == found), entries[0])
    if entry.check == found:
        update = {"status": "known-failure", "message": f"{entry.reason} ({result.message})"}
    elif result.status in FAILING:
        listed = f"{entry.file.name} expects it to fail at {entry.check}, not at {found}."
        update = {"message": f"{result.message} {listed}"}
    else:
        message = f"It no longer fails at {entry.check}: remove its entry from {entry.file.name}."
        update = {"status": "fail", "message": message}
    return result.model_copy(update=update)


def stale(known: Sequence[KnownFailure], cases: Sequence[Case], ids: Sequence[str]) -> list[str]:
    names = [*ids, *(name for case in cases for name in _names(case))]
    return [
        f"{entry.file.name}: the known failure {entry.case!r} matches no case"
        for entry in known
        if not entry.names(*names)
    ]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _names(case: Case) -> tuple[str, ...]:
    return case.name, case.label, case.id


def _entry(entry: dict[str, Any], number: int, path: Path) -> KnownFailure:
    required = ("case", "check", "reason")
    for key in entry:
        axes.one_of(f"key in failure {number}", key, (*required, *_AXES))
    for key in required:
        if not isinstance(entry.get(key), str) or not entry[key].strip():
            raise UsageError(f"failure {number} needs a {key}")
    case, check, reason = (entry[key].strip() for key in required)
    axes.one_of("check", check, (*CHECKS, "error", "crash", "timeout"))
    limits = {}
    for axis, valid in _AXES.items():
        if axis in entry:
            limits[axis] = _listed(entry[axis])
            if axis == "mesh":
                limits[axis] = [Mesh.named(each).sizes for each in limits[axis]]
            for value in limits[axis]:
                if axis == "world_size":
                    axes.within(axis, value, 1, axes.MAX_WORLD_SIZE)
                elif valid:
                    axes.one_of(axis, value, valid)
    return KnownFailure(case, check, reason, limits, path)
