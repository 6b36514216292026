"""Checks the arguments of `parity.Script`, as click does those of `parity script`."""

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parity.core.axes import one_of, within
from parity.core.errors import UsageError
from parity.core.files.layout import checked_layout, read_layout
from parity.core.mesh import Mesh
from parity.subjects.script.files.choosing import Files

_DTYPES = ("bfloat16", "float16", "float32", "mixed_bfloat16", "mixed_float16", "int8")


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """As the fields of a request. None leaves one out, and one with no rule here is passed on."""
    given = {name: value for name, value in options.items() if value is not None}
    found = {n: _RULES[n](n, value) if n in _RULES else value for n, value in given.items()}
    if isinstance(layout := given.get("layout"), str | os.PathLike):
        found["layout_file"] = Path(layout)
    if "files" in found or "writable" in found:
        found["files"] = Files(found.get("files", Files.way), found.pop("writable", ()))
    return found


def command(name: str, value: object) -> str:
    """The message leaves out the value, which may hold a credential."""
    if not isinstance(value, str):
        raise UsageError(f"{name} is one string for the shell, not a {type(value).__name__}")
    if not value.strip() or "\0" in value:
        raise UsageError(f"{name} is empty, or is no text")
    return value


def check_patterns(metrics: Mapping[str, str]) -> None:
    for name, pattern in metrics.items():
        try:
            groups = re.compile(pattern).groups
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(
                f"metric {name}: {pattern!r} is not a regular expression: {error}"
            ) from None
        if groups != 1:
            raise UsageError(
                f"metric {name}: its regex needs one group, around the number, as in "
                r"'val=val (\S+)'"
            )


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise UsageError(f"{name} must be a finite number, 0 or more, not {value!r}")
    return float(value)


def _seconds(name: str, value: Any) -> float:
    if not _number(name, value):
        raise UsageError(f"{name} must be more than 0 seconds")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} is True or False, not {value!r}")
    return value


def _layout(name: str, value: Any) -> dict[str, list[str | None]]:
    if isinstance(value, str | os.PathLike):
        return read_layout(Path(value))
    return checked_layout(value, name)


def _folders(name: str, value: Any) -> tuple[Path, ...]:
    folders = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str | os.PathLike) for each in folders):
        raise UsageError(f"{name} takes a folder or a list of them, not {value!r}")
    return tuple(map(Path, folders))


def _patterns(name: str, value: Any) -> dict[str, str]:
    pairs = value.items() if isinstance(value, Mapping) else [(None, None)]
    if not all(isinstance(text, str) and text for pair in pairs for text in pair):
        raise UsageError(f"{name} takes a dict that gives each name a regular expression")
    check_patterns(value)
    return dict(value)


_RULES: dict[str, Callable[[str, Any], Any]] = {
    "steps": lambda name, value: within(name, value, 1, 1000),
    "seed": lambda name, value: within(name, value, 0, 2**63),
    "world_size": lambda name, value: within(name, value, 2, 64),
    "dtype": lambda name, value: one_of(name, value, _DTYPES).removeprefix("mixed_"),
    "device": lambda name, value: one_of(name, value, ("auto", "cpu", "stand-in", "cuda")),
    "files": lambda name, value: one_of(name, value, ("auto", "overlay", "clone")),
    "mesh": lambda name, value: Mesh.named(value),
    "timeout": _seconds,
    "atol": _number,
    "rtol": _number,
    "same_data": _flag,
    "layout": _layout,
    "writable": _folders,
    "then": command,
    "metrics": _patterns,
}
