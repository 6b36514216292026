"""keras-hub, and the models that it converts from Hugging Face. Uses private names of Keras."""

import importlib
import importlib.util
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
    """Import keras-hub, bridging the names that it expects from an older Keras."""
    if not importlib.util.find_spec("keras_hub"):
        raise UsageError("keras-hub is not installed: pip install 'keras-parity[hub]'")
    from keras.src import backend
    from keras.src.backend.common import masking

    # keras-hub 0.32 looks for these where they were before Keras 3.16.
    for name in ("get_keras_mask", "set_keras_mask"):
        if not hasattr(backend, name):
            setattr(backend, name, getattr(masking, name))
    with _without_new_tensorflow():
        return importlib.import_module("keras_hub")


def load(location: str, weights: bool = True) -> "keras.Model":
    """The backbone at `hf://owner/name`, under the global dtype policy."""
    if not re.fullmatch(r"hf://[\w.-]+/[\w.-]+", location):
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
