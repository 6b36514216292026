"""Small models, and a comparison with one device, for the tests of the TensorFlow runtime."""

import keras
import numpy as np
from keras import layers

from tensor_parallel_keras import TensorParallelKeras


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def mlp(*middle):
    up, down = layers.Dense(12, "tanh", name="up"), layers.Dense(4, name="down")
    return keras.Sequential([keras.Input((6,)), up, *middle, down])


def assert_close(found, expected):
    for a, b in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def train_both(model, x, optimizer=lambda: keras.optimizers.SGD(0.1), steps=2, **options):
    """Check the losses, variables and slots against one device; return the wrapper and its log."""
    tp = TensorParallelKeras(model, 2, exact=False)
    y = normal(len(x), *model.output_shape[1:])
    for each in (model, tp):
        each.compile(optimizer(), "mse", **options)
    for _ in range(steps):
        with tp.runtime.traffic() as traffic:
            assert_close(tp.train_on_batch(x, y), model.train_on_batch(x, y))
    found, expected = ([*each.variables, *each.optimizer.variables] for each in (tp, model))
    assert_close([each.numpy() for each in found], [each.numpy() for each in expected])
    return tp, traffic
