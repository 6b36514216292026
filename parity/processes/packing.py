"""Packs a subject, or a function that builds one, for the journey to a worker."""

import contextlib
import inspect
import io
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle

from parity.core.errors import UsageError
from parity.frameworks.keras import lazy
from parity.processes.modules import is_users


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
        if not lazy.is_model(obj):
            return super().reducer_override(obj)
        from parity.frameworks.keras import saving

        return saving.reduced(obj)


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
