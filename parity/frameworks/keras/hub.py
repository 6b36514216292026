"""keras-hub, and the models that it converts from Hugging Face."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from parity.core.errors import UsageError

if TYPE_CHECKING:
    import keras


def import_keras_hub() -> ModuleType:
    """Import keras-hub in any process, and without TensorFlow. In a worker `import` works too."""
    if not importlib.util.find_spec("keras_hub"):
        raise UsageError("keras-hub is not installed: pip install 'keras-parity[hub]'")
    importlib.import_module("keras")  # first: a worker sets it up with the module below
    from parity.frameworks.keras.private import restore_names_for_keras_hub

    restore_names_for_keras_hub()
    with _without_new_tensorflow():
        return importlib.import_module("keras_hub")


def load(location: str, weights: bool = True) -> "keras.Model":
    """The backbone at `hf://owner/name`, under the global dtype policy."""
    if not (os.path.isabs(location) or re.fullmatch(r"hf://[\w.-]+/[\w.-]+", location)):
        raise UsageError(f"{location} is not of the form hf://owner/name")
    keras_hub = import_keras_hub()
    import keras

    from parity.frameworks.keras.private import numpy_initialisers

    try:
        with _without_new_tensorflow(), numpy_initialisers(blank=not weights):
            # Without a dtype, a preset that was saved in 16 bits would load in 16 bits.
            return keras_hub.models.Backbone.from_preset(
                location, load_weights=weights, dtype=keras.config.dtype_policy().name
            )
    except Exception as error:  # the client, the converters and safetensors each have their own
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"can't load {location}: {type(error).__name__}: {cause}") from error


def drop_preprocessor(model: "keras.Model") -> bool:
    """Whether it had one. A task's `predict` and `fit` apply it, and calling the task does not."""
    models = getattr(sys.modules.get("keras_hub"), "models", None)
    if not models or not isinstance(model, models.Task) or model.preprocessor is None:
        return False
    model.preprocessor = None
    return True


@contextmanager
def _without_new_tensorflow() -> Iterator[None]:
    """Make TensorFlow look absent, unless it is loaded already.

    keras-hub imports it wherever it is installed, which costs seconds and hundreds of megabytes,
    and backbones don't use it.
    """
    hidden = [] if "tensorflow" in sys.modules else ["tensorflow", "tensorflow_text"]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
