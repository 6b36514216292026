"""Numerical parity between a model and its sharded form: is that difference rounding or a bug?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.api import assert_parity, check
    from parity.cases import case
    from parity.engines.base import Engine
    from parity.errors import UsageError
    from parity.recording import record
    from parity.results import Result
    from parity.subjects import Derivatives, KerasModel, Pair, TorchModule

__all__ = [
    "Derivatives",
    "Engine",
    "KerasModel",
    "Pair",
    "Result",
    "TorchModule",
    "UsageError",
    "assert_parity",
    "case",
    "check",
    "record",
]

# Loaded on first use: the pytest plugin imports this package into every pytest run.
_HOMES = {
    "api": ("assert_parity", "check"),
    "cases": ("case",),
    "engines.base": ("Engine",),
    "errors": ("UsageError",),
    "recording": ("record",),
    "results": ("Result",),
    "subjects": ("Derivatives", "KerasModel", "Pair", "TorchModule"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"parity.{module}"), name)
    raise AttributeError(f"module 'parity' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
