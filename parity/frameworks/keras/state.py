"""Keras' global state. `lazy` comes here once Keras has been imported."""

import contextlib
from collections.abc import Iterator

import keras

from parity.frameworks.keras import private


def configure() -> None:
    keras.config.disable_traceback_filtering()
    keras.utils.disable_interactive_logging()
    private.restore_names_for_keras_hub()


def settings() -> dict[str, object]:
    config = keras.config
    return {
        "floatx": config.floatx(),
        "epsilon": config.epsilon(),
        "images": config.image_data_format(),
        "x64": config.x64_mode(),
    }


def clear() -> None:
    keras.backend.clear_session(free_memory=False)


def seed(seed: int) -> None:
    private.set_global_seed(seed)


@contextlib.contextmanager
def building(dtype: str) -> Iterator[None]:
    with _policy(dtype), private.numpy_initialisers():
        yield


@contextlib.contextmanager
def floats_as(dtype: str) -> Iterator[None]:
    """For new tensors, and for new layers, such as those that are made inside a `call`."""
    before = keras.config.floatx()
    with _policy(dtype):
        keras.config.set_floatx(dtype)
        try:
            yield
        finally:
            keras.config.set_floatx(before)


@contextlib.contextmanager
def _policy(dtype: str) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
