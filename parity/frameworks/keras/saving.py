"""Keras models in files, and on their way to a worker."""

import inspect
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import keras

from parity.core.errors import UsageError
from parity.frameworks.keras import private


def load(path: str, safe_mode: bool) -> keras.Model:
    try:
        return keras.saving.load_model(path, safe_mode=safe_mode)
    except Exception as error:
        text = " ".join(str(error).split())
        if "safe_mode" in text:
            cause = "it holds Python code, such as a Lambda layer's; pass --unsafe if you trust it"
        elif "Could not locate" in text:
            missing = text[text.rindex("Could not locate") :].split(". ")[0]
            cause = f"{missing}; load it in a function beside that class, and run file.py:function"
        else:
            cause = f"Keras can't load it: {text[:300]}"
        raise UsageError(f"{path}: {cause}") from None


def reduced(model: keras.Model) -> tuple[Callable[..., keras.Model], tuple[object, ...]]:
    """For pickle. Keras' own pickling would find only the classes that are registered with it."""
    parts = [model.loss, model.optimizer] if model.compiled else []
    for layer in private.all_layers(model):
        parts += [layer, *vars(layer).values()]
    kinds = [each if inspect.isfunction(each) else type(each) for each in parts]
    custom = {
        kind.__name__: kind
        for kind in kinds
        if (inspect.isfunction(kind) or hasattr(kind, "get_config"))
        and not kind.__module__.startswith("keras.")
    }
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        keras.saving.save_model(model, path := Path(folder) / "model.keras")
        return _unpickled, (path.read_bytes(), custom)


def _unpickled(data: bytes, custom: dict[str, object]) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model.keras").write_bytes(data)
        # Not safe mode: these bytes come from the caller's own process, with its code beside them.
        return keras.saving.load_model(path, custom_objects=custom, safe_mode=False)
