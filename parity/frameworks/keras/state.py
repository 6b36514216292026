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
    keras.config.set_dtype_policy(dtype)
    try:
        with private.numpy_initialisers():
            yield
    finally:
        keras.config.set_dtype_policy(keras.config.floatx())
