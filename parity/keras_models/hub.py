"""A released import path."""

from parity.frameworks.keras.hub import import_keras_hub

__all__ = ["import_keras_hub"]
