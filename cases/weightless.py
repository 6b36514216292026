"""Layers without weights, each acting across the axis that a Dense in front of it splits."""

import keras
import numpy as np
from _catalogue_parts import WIDTH, behind_dense, chain, flags, lengths, sizes
from hypothesis import strategies as st
from keras import layers

import parity

odd_units = [{"units": 13}]
rates = st.sampled_from([0.1, 0.25, 0.5])
NOISES = ["GaussianNoise", "GaussianDropout", "AlphaDropout", "SpatialDropout1D"]


@parity.case(
    op="Softmax",
    examples=[*odd_units, {"scale": 30.0}],
    units=sizes,
    scale=st.sampled_from([1.0, 30.0]),
)
def softmax(units=WIDTH, scale=1.0):
    """Large logits show a maximum that was taken over one shard."""
    return behind_dense(units, layers.Rescaling(scale), layers.Softmax())


@parity.case(
    op="MaxPooling1D",
    examples=[{"units": 13, "window": 2}],
    units=st.integers(5, 40),
    window=st.integers(2, 5),
)
def max_pooling(units=WIDTH, window=5):
    """With channels first, the windows slide along the split axis and straddle ranks."""
    layer = layers.MaxPooling1D(window, data_format="channels_first")
    return behind_dense(units, layer, outer=(3,))


@parity.case(op="GlobalAveragePooling1D", examples=odd_units, units=sizes, keepdims=flags)
def global_average_pooling(units=WIDTH, keepdims=False):
    layer = layers.GlobalAveragePooling1D("channels_first", keepdims)
    return behind_dense(units, layer, outer=(3,))


@parity.case(op="Reshape", examples=[{"rows": 13, "columns": 2}], rows=lengths, columns=lengths)
def reshape(rows=3, columns=8):
    regroup = layers.Reshape((rows, columns))
    return behind_dense(rows * columns, regroup, layers.Permute((2, 1)), layers.Dense(WIDTH))


@parity.case(op="Flatten", examples=odd_units, units=sizes, length=lengths)
def flatten(units=WIDTH, length=3):
    """Flattening interleaves the shards, so they are not the next kernel's row blocks."""
    return behind_dense(units, layers.Flatten(), layers.Dense(WIDTH), outer=(length,))


def two_branches(left, right):
    x = keras.Input((3, WIDTH))
    return x, [layers.Dense(left)(x), layers.Dense(right)(x)]


@parity.case(op="Concatenate", examples=[{"left": 13, "right": 11}], left=sizes, right=sizes)
def concatenate(left=WIDTH, right=8):
    x, branches = two_branches(left, right)
    return keras.Model(x, layers.Dense(WIDTH)(layers.Concatenate()(branches)))


@parity.case(op="Merging", examples=odd_units, units=sizes)
def elementwise_merging(units=WIDTH):
    x, branches = two_branches(units, units)
    merges = [layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum]
    return keras.Model(x, layers.Add()([merge()(branches) for merge in merges]))


@parity.case(
    op="Merging", examples=[{"units": 13, "normalize": False}], units=sizes, normalize=flags
)
def dot(units=WIDTH, normalize=True):
    x, branches = two_branches(units, units)
    return keras.Model(x, layers.Dot(2, normalize)(branches))


@parity.case(op="Dropout", examples=odd_units, units=sizes, rate=rates)
def dropout(units=WIDTH, rate=0.25):
    return behind_dense(units, layers.Dropout(rate), layers.Dense(WIDTH))


@parity.case(
    op="Noise",
    examples=[*odd_units, *({"kind": kind} for kind in NOISES[1:])],
    kind=st.sampled_from(NOISES),
    units=sizes,
    rate=rates,
)
def noise(kind="GaussianNoise", units=WIDTH, rate=0.25):
    return behind_dense(units, getattr(layers, kind)(rate), layers.Dense(WIDTH), outer=(3,))


@parity.case(op="Masking", examples=odd_units, units=sizes)
def masking(units=WIDTH):
    """A step is masked only if it is zero on every rank; some here are zero on just one."""
    x = np.random.default_rng(0).standard_normal((8, 5, WIDTH), dtype="float32")
    x[:, 0, WIDTH // 2 :] = 0
    x[:, 1, : WIDTH // 2] = 0
    for index, sample in enumerate(x):
        sample[2 + index % 4 :] = 0
    keeps_zeros = layers.Dense(units, use_bias=False, kernel_initializer="identity")
    model = chain((5, WIDTH), keeps_zeros, layers.Masking(), layers.GlobalAveragePooling1D())
    return parity.KerasModel(model, x=x)
