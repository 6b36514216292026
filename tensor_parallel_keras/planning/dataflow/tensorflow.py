"""A tensor in a TensorFlow graph knows its operation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

_SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank")


def tracing() -> AbstractContextManager[Callable]:
    return nullcontext(_operands)


def _operands(tensor: Any) -> Sequence[Any]:
    if not tf.is_symbolic_tensor(tensor) or tensor.op.type in _SHAPE_ONLY:
        return ()
    return tensor.op.inputs
