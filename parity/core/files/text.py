"""Text files as people really save them, within limits that they never reach."""

import itertools
import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from parity.core.errors import UsageError

MAX_BYTES = 4 << 20
MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit"

# A string that is never closed matches too, so that no text takes quadratic time.
_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_TOML_TEXT = "|".join(
    [
        r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}',
        r"'''(?:[^']++|'(?!''))*+'{0,5}",
        _JSON_STRING,
        r"'[^']*+'?",
        r"#[^\n]*+",
    ]
)
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}


def require_file(path: Path) -> None:
    if not path.exists():
        raise UsageError(f"{path}: no such file")
    if path.is_dir():
        raise UsageError(f"{path}: it is a folder, not a file")
    if path.is_file() and not path.stat().st_size:
        raise UsageError(f"{path}: the file is empty")


def read_text(path: Path) -> str:
    require_file(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path}: it is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: it is not UTF-8 text (see byte {error.start})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    bare = re.sub(_TOML_TEXT, "", text, flags=re.DOTALL)
    longest_key = max(each.count(".") for each in re.split(r"[\n=,]", bare))
    if longest_key > MAX_DEPTH or _is_too_deep(bare):
        raise UsageError(f"{path}: {TOO_DEEP}")
    try:
        return tomllib.loads(text)
    except ValueError as error:  # a number may have too many digits
        raise UsageError(f"{path}: it is not valid TOML: {error}") from None


def read_json(path: Path) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise UsageError(f"{path}: {twice!r:.80} is given twice")
        return found

    if json_is_too_deep(text := read_text(path)):
        raise UsageError(f"{path}: {TOO_DEEP}")
    try:
        return json.loads(text, object_pairs_hook=once_each)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{path}: it is not valid JSON: {error}") from None


def json_is_too_deep(text: str) -> bool:
    """Ask before parsing. The text may be only the start of a file."""
    return _is_too_deep(text, _JSON_STRING)


def _is_too_deep(text: str, skipped: str = "(?!)") -> bool:
    # Each match is one bracket, with all that comes before it.
    pattern = rf"(?:{skipped}|[^\[\]{{}}\"]++|\")*+([\[\]{{}}]|\Z)"
    steps = (_STEPS.get(each[1], 0) for each in re.finditer(pattern, text, re.DOTALL))
    return any(depth > MAX_DEPTH for depth in itertools.accumulate(steps))
