"""Every use of TensorFlow's private names by the harness."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import op_callbacks, random_seed


@contextlib.contextmanager
def keeping_kernels() -> Iterator[None]:
    """Put off emptying the kernel cache until a random op needs that, to start its stream anew.

    Setting the seed empties it, and every function that has run must then be optimised again.
    """
    clear, get_seed = pywrap_tfe.TFE_ContextClearCaches, random_seed.get_seed
    owed: set[Any] = set()

    def clear_and_get_seed(*args: Any, **kwargs: Any) -> Any:
        while owed:
            clear(owed.pop())
        return get_seed(*args, **kwargs)

    with (
        patch.object(pywrap_tfe, "TFE_ContextClearCaches", owed.add),
        patch.object(random_seed, "get_seed", clear_and_get_seed),
    ):
        yield


def keep_strategies_apart() -> None:
    """Give each new `MirroredStrategy` collective keys of its own.

    Each would count from the same key. A second one in the process, with another dtype or number
    of devices, would then abort every collective for good.
    """
    bases = itertools.count(step=16)
    assert hasattr(tf.distribute.MirroredStrategy, "_collective_key_base")
    tf.distribute.MirroredStrategy._collective_key_base = property(lambda _: next(bases))


@contextlib.contextmanager
def replacing_results(
    replace: Callable[[str, Sequence[tf.Tensor], list[tf.Tensor]], list[tf.Tensor]],
) -> Iterator[None]:
    """In the graph being traced, `replace(kind, inputs, outputs)` gives each op's outputs."""
    ours = tf.compat.v1.get_default_graph()

    def callback(
        kind: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        return replace(kind, inputs, list(outputs)) if graph is ours and outputs else None

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
