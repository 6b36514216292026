"""Finds an engine by its name."""

import importlib

from parity.axes import one_of
from parity.engines.base import Engine

_BUILT_IN = {"tensor-parallel": "tensor_parallel"}


def engine_names() -> tuple[str, ...]:
    return tuple(_BUILT_IN)


def engine_named(name: str) -> Engine:
    module = _BUILT_IN[one_of("engine", name, engine_names())]
    engine: Engine = importlib.import_module(f"parity.engines.{module}").ENGINE
    return engine
