"""Inside a layer's call, a split variable is read whole, unless it is let through in shards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from tensor_parallel_keras import keras_private, watching_private

_in_shards: ContextVar[frozenset[int]] = ContextVar("in shards", default=frozenset())
_in_forward_pass = ContextVar("in a forward pass", default=False)


def read_whole(variable: keras.Variable, gather: Callable[[Any], Any]) -> None:
    """From now on. So code that we know nothing about computes as it does on one device."""

    def read(stored: Any) -> Any:
        computing = _in_forward_pass.get() or watching_private.inside_a_layer()
        return gather(stored) if computing and id(variable) not in _in_shards.get() else stored

    keras_private.filter_reads(variable, read, lambda: in_shards([variable]))


@contextmanager
def in_shards(variables: Iterable[keras.Variable]) -> Iterator[None]:
    token = _in_shards.set(_in_shards.get() | set(map(id, variables)))
    try:
        yield
    finally:
        _in_shards.reset(token)


@contextmanager
def forward_pass() -> Iterator[None]:
    """For a model's `call` that Keras runs without counting it as one, as `stateless_call` does."""
    token = _in_forward_pass.set(True)
    try:
        yield
    finally:
        _in_forward_pass.reset(token)
