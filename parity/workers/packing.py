"""Packs a subject, or a function that builds one, for the journey to a worker."""

import contextlib
import inspect
import io
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from parity.errors import UsageError
from parity.workers.hygiene import is_users


def pack(subject: Any) -> bytes:
    """The user's own code goes by value if it can, since a worker may be unable to import it."""
    with contextlib.suppress(Exception), _users_modules_by_value():
        return _dumps(subject)
    try:
        return _dumps(subject)
    except Exception as error:
        raise UsageError(cannot_travel(error)) from None


def cannot_travel(error: Exception) -> str:
    cause = " ".join(str(error).split())[:200]
    return (
        f"the subject can't travel to a worker process ({type(error).__name__}: {cause}); pass a "
        "function that builds it instead"
    )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        keras = sys.modules.get("keras")
        if keras is None or not isinstance(obj, keras.Model):
            return super().reducer_override(obj)
        # Keras' own pickling would find only the classes that are registered with it.
        from parity.keras_models.private import all_layers

        parts = [obj.loss, obj.optimizer] if obj.compiled else []
        for layer in all_layers(obj):
            parts += [layer, *vars(layer).values()]
        kinds = [each if inspect.isfunction(each) else type(each) for each in parts]
        custom = {
            kind.__name__: kind
            for kind in kinds
            if (inspect.isfunction(kind) or hasattr(kind, "get_config"))
            and not kind.__module__.startswith("keras.")
        }
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            keras.saving.save_model(obj, path := Path(folder) / "model.keras")
            return _load_model, (path.read_bytes(), custom)


def _load_model(data: bytes, custom: dict[str, Any]) -> Any:
    import keras

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "model.keras").write_bytes(data)
        # Not safe mode: these bytes come from the caller's own process, with its code beside them.
        return keras.saving.load_model(path, custom_objects=custom, safe_mode=False)


def _dumps(subject: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(subject)
    return buffer.getvalue()


@contextlib.contextmanager
def _users_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if inspect.ismodule(module)
        and module.__name__ == name
        and name not in registered
        and is_users(vars(module).get("__file__"))
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
