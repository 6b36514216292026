"""Finds an engine: built in, installed under an entry point, or in the user's file or module."""

import functools
import importlib
import os
import pkgutil
import sys
import zlib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from parity.core.axes import one_of
from parity.core.errors import UsageError
from parity.core.subject import kind_with_engine
from parity.subjects.keras.engine import Engine

ENTRY_POINTS = "parity.engines"


def engine_names() -> tuple[str, ...]:
    return tuple({**_built_in(), **_installed()})


def engine_named(text: str) -> Engine:
    """`text` is a name, `file.py:NAME` or `module:NAME`."""
    if not isinstance(text, str):
        raise UsageError(f"name an engine as 'file.py:NAME' or 'module:NAME', not as {text!r}")
    if text in _built_in():
        return _built_in()[text]
    home, _, attribute = text.rpartition(":")
    if text.endswith(".py"):
        raise UsageError(f"engine {text}: say which of its names is the engine, as in {text}:NAME")
    if not home:
        return _loaded(text, _installed()[one_of("engine", text, engine_names())].load)
    find = _import_file if home.endswith(".py") else _import_module
    return _loaded(text, lambda: getattr(find(home), attribute))


def engine_label(text: str) -> str:
    """What stands for the engine in ids and results: its own name, without any path."""
    return engine_named(text).name if ":" in text else text


def _built_in() -> dict[str, Engine]:
    """Found by name, as any other plug-in is: the adapters build on this package."""
    return pkgutil.resolve_name("parity.adapters:ENGINES")


@functools.cache
def _installed() -> dict[str, metadata.EntryPoint]:
    return {each.name: each for each in metadata.entry_points(group=ENTRY_POINTS)}


def _loaded(text: str, load: Callable[[], Any]) -> Engine:
    try:
        engine = load()
    except (Exception, SystemExit) as error:
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"engine {text} does not load: {kind}{cause}") from None
    if not isinstance(engine, Engine):
        raise UsageError(f"engine {text} is a {type(engine).__name__}, not a parity.Engine")
    if engine.name in _built_in() or kind_with_engine(engine.name):
        raise UsageError(f"engine {text} is called {engine.name!r}, as a built-in one is")
    return engine


def _import_module(name: str) -> ModuleType:
    """The working folder counts, as it does in a worker."""
    sys.path.append(folder := os.getcwd())
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(folder)


def _import_file(text: str) -> ModuleType:
    """Once for each version of the file, though a worker forgets it between builds."""
    path = Path(text).resolve()
    if not path.is_file():
        raise UsageError("there is no such file")
    source = path.read_bytes()
    name = f"_parity_engine_{zlib.crc32(bytes(path) + source)}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the modules beside it
        try:
            exec(compile(source, str(path), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
