"""Keeps one case's global state from reaching the next case in the same worker.

What can be put back is put back. A worker with changed settings or a patched library is retired.
"""

import gc
import operator
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from parity import frameworks
from parity.frameworks.keras import lazy
from parity.processes.modules import forget_users_modules, is_users
from parity.processes.parent import spoil

# Read when a framework starts, or set for this process alone: these don't follow the caller.
_FIXED = ("PARITY_WORKER", "KERAS_", "TF_", "DTENSOR_", "GLOO_", "OMP_", "XLA_", "CUDA_", "JAX_")
_WATCHED = (
    *("keras", "tensor_parallel_keras", "parity."),
    *("torch.nn", "torch.optim", "torch.distributed", "jax.numpy", "jax.lax", "jax.nn"),
)
_MANY_MODULES = 100
_TOP_LEVEL = ("jax", "numpy", "tensorflow", "torch")


@dataclass(frozen=True)
class Context:
    """The surroundings in which the caller would have run a case."""

    folder: str
    path: tuple[str, ...]
    environment: dict[str, str]


_before: list[tuple[Context, dict[str, Any]]] = []
_modules_frozen = 0
_classes: dict[str, list[type]] = {}
_attributes: dict[int, list[Any]] = {}


def context() -> Context:
    return Context(os.getcwd(), tuple(sys.path), dict(os.environ))


def run(caller: Context, function: Callable[..., Any], *args: object) -> Any:
    """Calls it in the caller's surroundings, and cleans up after it."""
    begin(caller)
    try:
        return function(*args)
    finally:
        end()


def begin(caller: Context) -> None:
    _before[:] = [(context(), _settings())]
    path = dict.fromkeys([*sys.path, *caller.path, caller.folder])
    _enter(Context(caller.folder, tuple(path), caller.environment))


def end() -> None:
    global _modules_frozen
    own, settings = _before.pop()
    forget_users_modules()
    _enter(own)
    lazy.clear()
    gc.collect()
    if len(sys.modules) > _modules_frozen + _MANY_MODULES:
        _modules_frozen = len(sys.modules)
        gc.freeze()  # or every later collection would walk the libraries that this case imported
    if _settings() != settings or lazy.settings_changed() or _patched():
        spoil()


def _enter(target: Context) -> None:
    if os.path.isdir(target.folder):
        os.chdir(target.folder)
    sys.path[:] = target.path
    for name in {*os.environ, *target.environment}:
        if name.startswith(_FIXED):
            continue
        if name in target.environment:
            os.environ[name] = target.environment[name]
        else:
            del os.environ[name]


def _settings() -> dict[str, object]:
    return {"numpy": np.geterr(), **frameworks.this_process().settings()}


def _patched() -> bool:
    """Whether an attribute of a library is now a user's function or class, or a mock."""
    for name, module in list(sys.modules.items()):
        if module is None or not (name.startswith(_WATCHED) or name in _TOP_LEVEL):
            continue
        if values := _if_changed(module):
            if any(map(_is_patch, values)):
                return True
            classes = [each for each in values if issubclass(type(each), type)]
            _classes[name] = [each for each in classes if vars(each).get("__module__") == name]
        if any(any(map(_is_patch, _if_changed(each))) for each in _classes.get(name, ())):
            return True
    return False


def _if_changed(owner: Any) -> list[Any]:
    """Its attributes, unless they are the ones that it had when it was last looked at."""
    values = list(vars(owner).values())
    earlier = _attributes.get(id(owner), ())
    if len(values) == len(earlier) and all(map(operator.is_, values, earlier)):
        return []
    _attributes[id(owner)] = values
    return values


def _is_patch(value: Any) -> bool:
    if type(value) in (property, staticmethod, classmethod):
        value = value.fget if type(value) is property else value.__func__
    if type(value) is FunctionType:
        return is_users(value.__code__.co_filename)
    if issubclass(type(value), type):
        return str(vars(value).get("__module__")).startswith("_parity_case_")
    return type(value).__module__ == "unittest.mock"
