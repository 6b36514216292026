"""Numerical parity between a model and its sharded form: is that difference rounding or a bug?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.core.cases import case
    from parity.core.errors import UsageError
    from parity.core.results import Result
    from parity.report.frame import read_results
    from parity.session.api import assert_parity, check
    from parity.subjects import Derivatives, JaxModel, KerasModel, Pair, Script, TorchModule
    from parity.subjects.keras.engine import Engine
    from parity.traces.recorder import record

__all__ = [
    "Derivatives",
    "Engine",
    "JaxModel",
    "KerasModel",
    "Pair",
    "Result",
    "Script",
    "TorchModule",
    "UsageError",
    "assert_parity",
    "case",
    "check",
    "read_results",
    "record",
]

# Loaded on first use: the pytest plugin imports this package into every pytest run.
_HOMES = {
    "session.api": ("assert_parity", "check"),
    "core.cases": ("case",),
    "subjects.keras.engine": ("Engine",),
    "core.errors": ("UsageError",),
    "traces.recorder": ("record",),
    "report.frame": ("read_results",),
    "core.results": ("Result",),
    "subjects": ("Derivatives", "JaxModel", "KerasModel", "Pair", "Script", "TorchModule"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"parity.{module}"), name)
    raise AttributeError(f"module 'parity' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
