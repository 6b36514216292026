"""Every use of TensorFlow's private names by the harness."""

import itertools

import tensorflow as tf


def keep_strategies_apart() -> None:
    """Give each new `MirroredStrategy` collective keys of its own.

    Each would count from the same key. A second one in the process, with another dtype or number
    of devices, would then abort every collective for good.
    """
    bases = itertools.count(step=16)
    assert hasattr(tf.distribute.MirroredStrategy, "_collective_key_base")
    tf.distribute.MirroredStrategy._collective_key_base = property(lambda _: next(bases))
