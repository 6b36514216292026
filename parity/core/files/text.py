"""Text files as people really save them."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any

from parity.core.errors import UsageError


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
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: it is not UTF-8 text (see byte {error.start})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: it is not valid TOML: {error}") from None


def read_json(path: Path) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise UsageError(f"{path}: {twice!r} is given twice")
        return dict(pairs)

    try:
        return json.loads(read_text(path), object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}: it is not valid JSON: {error}") from None
