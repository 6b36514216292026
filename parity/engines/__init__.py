"""The engines that a Keras model can be run through: one adapter file each."""

from parity.engines.base import Engine
from parity.engines.registry import engine_named, engine_names

__all__ = ["Engine", "engine_named", "engine_names"]
