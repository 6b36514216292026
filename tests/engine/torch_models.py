"""Models to train beside their wrappers, on simulated ranks and under torchrun."""

import warnings
from collections import Counter

import keras
import numpy as np
import torch
from keras import layers
from torch.utils._python_dispatch import TorchDispatchMode

from tensor_parallel_keras import TensorParallelKeras


def wrap(model, world_size, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ranks are simulated")
        return TensorParallelKeras(model, world_size, **{"exact": False, **options})


def stack(shape, *parts):
    return keras.Sequential([keras.Input(shape), *parts])


def transformer():
    ids = keras.Input((6,), dtype="int32")
    embedding = layers.ReversibleEmbedding(13, 8, mask_zero=True)
    x = embedding(ids)
    x = x + layers.MultiHeadAttention(4, 3, dropout=0.2)(x, x, use_causal_mask=True)
    x = layers.RMSNormalization()(x)
    x = x + layers.GroupQueryAttention(3, 6, 1)(x, x, use_causal_mask=True)
    x = layers.Dense(8)(layers.Dropout(0.3)(layers.Dense(13, "gelu")(x)))
    return keras.Model(ids, embedding(x, reverse=True))


def convolutions():
    return stack(
        (7, 7, 3),
        layers.Conv2D(9, 3, padding="same", kernel_regularizer="l2"),
        layers.BatchNormalization(),
        layers.DepthwiseConv2D(2, depth_multiplier=2),
        layers.Conv2D(12, 2, groups=3),
        layers.Dropout(0.3),
        layers.SeparableConv2D(7, 2, depth_multiplier=2),
        layers.Conv2DTranspose(6, 2, strides=2),
        layers.Dropout(0.3),
        layers.AveragePooling2D(2),
        layers.Conv2D(1, 1),
    )


def sequences():
    return stack(
        (6, 4),
        layers.Conv1D(7, 2),
        layers.Dropout(0.3),
        layers.GaussianNoise(0.1),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
        layers.GRU(4, reset_after=False, kernel_regularizer="orthogonal_regularizer"),
        layers.Dense(5, kernel_constraint="unit_norm"),
        layers.PReLU("ones"),
    )


MODELS = [transformer, convolutions, sequences]


def batch(model):
    random = np.random.default_rng(0)
    shape = (4, *model.input_shape[1:])
    x = (
        random.integers(0, 13, shape)
        if "int" in model.inputs[0].dtype
        else random.normal(size=shape)
    )
    y = random.normal(size=(4, *model.output_shape[1:]))
    return x.astype(model.inputs[0].dtype), y.astype("float32")


def step_on_one_device(model, x, y):
    """`train_on_batch`, which under torchrun would take the ranks for data-parallel replicas."""
    model.zero_grad()
    loss = model.compute_loss(x, y, model(x, training=True))
    model.optimizer.scale_loss(loss).backward()
    with torch.no_grad():
        weights = model.trainable_weights
        model.optimizer.apply([weight.value.grad for weight in weights], weights)
    return loss.item()


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        a, b = map(keras.ops.convert_to_numpy, (a, b))
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def check_training(build, world_size, optimizer=keras.optimizers.SGD, steps=2, **options):
    keras.utils.set_random_seed(0)
    model = build()
    tp = wrap(model, world_size, **options)
    x, y = batch(model)
    model.compile(optimizer(), "mse")
    tp.compile(optimizer(), "mse")
    for step in range(steps):
        torch.manual_seed(step)
        expected = step_on_one_device(model, x, y)
        torch.manual_seed(step)
        assert_close([tp.train_on_batch(x, y)], [expected])
    assert_close(tp.get_weights(), model.get_weights())
    assert_close(tp.optimizer.variables, model.optimizer.variables)
    assert_close([tp.predict(x, verbose=0)], [model(x)])
    return tp


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if "c10d" in func.namespace and name.startswith(("all_", "broadcast")):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))
