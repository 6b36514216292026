"""Small models and comparisons for the engine's backend-neutral tests."""

import contextlib
import warnings
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

from tensor_parallel_keras import TensorParallelKeras


def wrap(model, world_size=2, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*simulat")  # torch, outside torchrun
        return TensorParallelKeras(model, world_size, **{"exact": False, **options})


@contextlib.contextmanager
def numpy_weights():
    """Draw trainable weights, biases too, in NumPy: jax compiles an initialiser for each shape."""
    add_weight = keras.Layer.add_weight

    def draw(shape, dtype=None):
        return (0.3 * np.random.normal(size=shape)).astype(dtype)

    def add_drawn(layer, *args, **options):
        if options.get("trainable", True):
            options["initializer"] = draw
        return add_weight(layer, *args, **options)

    with mock.patch.object(keras.Layer, "add_weight", add_drawn):
        yield


@numpy_weights()
def stack(shape, *parts, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *parts])


def mlp(**options):
    up = layers.Dense(16, "tanh", name="up", **options)
    return stack((8,), up, layers.Dense(4, name="down"))


@numpy_weights()
def attend(layer, width=16):
    inputs = keras.Input((5, width))
    return keras.Model(inputs, layer(inputs, inputs))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def axes(plan):
    return {placement.name: placement.axis for placement in plan.placements}


def values(variables):
    return [ops.convert_to_numpy(variable) for variable in variables]


def assert_close(actual, expected, tolerance=1e-5):
    keras.tree.assert_same_structure(actual, expected)
    for a, e in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        a, e = ops.convert_to_numpy(a), ops.convert_to_numpy(e)
        np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance, strict=True)


def assert_trains_alike(model, x, y=None, steps=2, optimizer=None, **compile_options):
    """Train a wrapper, then the model, and return the wrapper."""
    tp = wrap(model)
    logs = []
    for each in (tp, model):
        each.compile(optimizer() if optimizer else keras.optimizers.SGD(0.1), **compile_options)
        logs.append([each.train_on_batch(x, y, return_dict=True) for _ in range(steps)])
    assert_close(*logs)
    assert_close(tp.get_weights(), model.get_weights())
    return tp


class Weighted(keras.Model):
    """A frozen part, and a loss that reads attributes and variables."""

    def __init__(self):
        super().__init__()
        self.base, self.head = mlp(), layers.Dense(4, name="head")
        self.base.trainable = False
        self.scale, self.shares = 1.0, {"penalty": 1.0}
        self.beta = self.add_weight(initializer="ones", trainable=False, name="beta")
        self.gamma = self.add_weight(initializer="ones", trainable=False, name="gamma")

    def call(self, x):
        return self.head(self.base(x))

    def compute_loss(self, x, y, y_pred, sample_weight):
        penalty = self.shares["penalty"] * self.beta * self.gamma * ops.mean(y_pred**2) / 10
        return self.scale * super().compute_loss(x, y, y_pred, sample_weight) + penalty


@numpy_weights()
def weighted():
    np.random.seed(0)
    model = Weighted()
    model(normal(4, 8))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def assert_alike_after(use):
    """`use(runner, original)` on a wrapper and its model, and on a model that is both."""
    original, alone = weighted(), weighted()
    tp = wrap(original)
    assert_close(use(tp, original), use(alone, alone))
    assert_close(tp.get_weights(), alone.get_weights())


class Block(layers.Layer):
    """Attention and a gated MLP from bare projections, whose names give nothing away."""

    def __init__(self, width=16, heads=4, **options):
        super().__init__(**options)
        self.heads = [
            layers.EinsumDense("btd,ndh->btnh", (None, heads, 4), name=name) for name in "abc"
        ]
        self.merge = layers.EinsumDense("btnh,hnd->btd", (None, width), name="d")
        self.shrink = layers.Dense(width, name="e")  # made before the two that feed it
        self.widen = [layers.Dense(width, name=name) for name in "fg"]

    def call(self, x):
        q, k, v = self.heads[0](x + 1), self.heads[1](x + 1), self.heads[2](x)
        weights = ops.softmax(ops.einsum("btnh,bsnh->bnts", q, k))
        x = x + self.merge(ops.einsum("bnts,bsnh->btnh", weights, v))
        return x + self.shrink(ops.silu(self.widen[0](x * 2)) * self.widen[1](x * 2))


class Tangled(keras.Model):
    """No usable config; a shared, a frozen and a tied layer; a closure; seed state."""

    def __init__(self, unserialisable):
        super().__init__()
        self.table = layers.Embedding(12, 8, name="table")
        self.parts = {"shared": layers.Dense(8, "tanh", name="shared")}
        self._self_attention = layers.Dense(8, name="frozen", trainable=False)
        self.noise = layers.Dropout(0.3, seed=1)
        self.unembed = lambda x: ops.matmul(x, ops.transpose(self.table.embeddings))

    def call(self, ids, training=False):
        x = self.parts["shared"](self._self_attention(self.parts["shared"](self.table(ids))))
        return self.unembed(self.noise(x, training=training))
