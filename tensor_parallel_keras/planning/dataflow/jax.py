"""A jax tracer remembers the equation that made it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from tensor_parallel_keras.runtimes.jax.private import operands


def tracing() -> AbstractContextManager[Callable]:
    return nullcontext(operands)
