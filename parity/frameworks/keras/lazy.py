"""Keras in a worker, which imports it only when a case does. This module never imports it."""

import contextlib
import importlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType

import numpy as np

from parity import frameworks

_waiting: list[Callable[[], object]] = []
_first_settings: dict[str, object] = {}


def is_model(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("keras"), "Model", ()))


def main_optimizer(model: object) -> object:
    """The first that it holds, as a GAN does, or else the one that it was compiled with."""
    kind = getattr(sys.modules.get("keras"), "Optimizer", ())
    compiled = getattr(model, "optimizer", None)
    attributes = getattr(model, "__dict__", {}).values()
    return next((x for x in attributes if isinstance(x, kind) and x is not compiled), compiled)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Around `import keras`. Afterwards all is as if it had been imported before the job began."""
    python, numpy = random.getstate(), np.random.get_state()
    yield
    random.setstate(python)
    np.random.set_state(numpy)
    _state().configure()
    _first_settings.update(_state().settings())
    for enter in _waiting:
        enter()


def clear() -> None:
    """Forget an earlier case's layer names, distribution, traces and compiled code."""
    frameworks.this_process().clear()
    if "keras" in sys.modules:
        _state().clear()


def settings_changed() -> bool:
    return bool(_first_settings) and _state().settings() != _first_settings


def seeded(seed: int) -> AbstractContextManager[None]:
    """Seeds Python, NumPy and the framework now, and Keras if it is imported before the end."""
    random.seed(seed)
    np.random.seed(seed)
    frameworks.this_process().seed(seed)
    return _once_imported(lambda: contextlib.nullcontext(_state().seed(seed)))


def building(dtype: str) -> AbstractContextManager[None]:
    """Inside, new layers have that dtype policy, and their weights are drawn in NumPy."""
    return _once_imported(lambda: _state().building(dtype))


@contextlib.contextmanager
def _once_imported(scope: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if "keras" in sys.modules:
            stack.enter_context(scope())
        else:
            _waiting.append(lambda: stack.enter_context(scope()))
            stack.callback(_waiting.pop)
        yield


def _state() -> ModuleType:
    return importlib.import_module("parity.frameworks.keras.state")
