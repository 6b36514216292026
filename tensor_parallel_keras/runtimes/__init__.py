"""The one place that picks a module by the name of Keras' backend."""

import importlib
from types import ModuleType

import keras

BACKENDS = ("jax", "tensorflow", "torch")


def current(package: str = __name__) -> ModuleType:
    """The module in `package` that is named after Keras' backend."""
    backend = keras.backend.backend()
    if backend not in BACKENDS:
        raise ImportError(
            f"Keras' {backend} backend cannot split a model. Set KERAS_BACKEND to one of "
            f"{', '.join(BACKENDS)} before importing Keras."
        )
    return importlib.import_module(f"{package}.{backend}")
