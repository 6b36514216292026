"""The ways in which a stand-in takes the place of one of torch's functions."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone

Function = Callable[..., Any]


def around(owner: Any, name: str, wrapper: Function) -> None:
    """`wrapper` is given the plain function first. An older torch may lack the name."""
    if (plain := getattr(owner, name, None)) is None:
        return
    not_compiled_alone(wrapper)

    @functools.wraps(plain)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(plain, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    not_compiled_alone(wrapped)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)


def with_arguments(owner: Any, name: str, **changes: Callable[[Any], Any]) -> None:
    """Each named argument goes through its function first, and so does a default."""

    def wrapper(plain: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return plain(*args, **kwargs)
        call = inspect.signature(plain).bind(*args, **kwargs)
        call.apply_defaults()
        for each in changes.keys() & call.arguments.keys():
            call.arguments[each] = changes[each](call.arguments[each])
        return plain(*call.args, **call.kwargs)

    around(owner, name, wrapper)


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, change))


class _AfterImport:
    def __init__(self, name: str, change: Callable[[ModuleType], None]) -> None:
        self._name, self._change, self._is_looking = name, change, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                self._change(module)

            spec.loader.exec_module = exec_module
        return spec
