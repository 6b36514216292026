"""A released import path."""

from parity.subjects.keras.engine import Engine
from parity.subjects.keras.registry import engine_named, engine_names

__all__ = ["Engine", "engine_named", "engine_names"]
