"""`--layout`: patterns of weight names, each with a list of axes, in JSON or TOML."""

import re
from collections.abc import Mapping
from pathlib import Path

from parity.core.errors import UsageError
from parity.core.files.text import read_json, read_toml, require_file

MAX_PATTERN = 10_000
# TOML has no null.
_NONE = (None, False, "", "none", "null", "-")


def read_layout(path: Path) -> dict[str, list[str | None]]:
    require_file(path)
    readers = {".json": read_json, ".toml": read_toml}
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path}: a layout must be a .json or .toml file")
    return checked_layout(readers[path.suffix.lower()](path), path)


def checked_layout(table: object, path: Path | str) -> dict[str, list[str | None]]:
    """`path` says in a message where it comes from."""
    example = 'such as {".*up/kernel": [null, "model"]}'
    if not (isinstance(table, Mapping) and table and all(isinstance(p, str) for p in table)):
        raise UsageError(f"{path}: a layout maps patterns to lists of axes, {example}")
    layout = {}
    for pattern, axes in table.items():
        if len(pattern) > MAX_PATTERN:
            raise UsageError(
                f"{path}: {pattern!r:.60} is over the limit of {MAX_PATTERN} characters"
            )
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise UsageError(
                f"{path}: {pattern!r:.200} is not a regular expression: {error}"
            ) from None
        is_a_list = isinstance(axes, list | tuple)
        if not is_a_list or not all(a in _NONE or isinstance(a, str) for a in axes):
            raise UsageError(f"{path}: {pattern!r} needs a list of axes, {example}")
        layout[pattern] = [None if a in _NONE or a.lower() in _NONE else a for a in axes]
    return layout
