"""Layers in any order, so that `parity search` tries each after each."""

import keras
from hypothesis import strategies as st
from keras import layers

import parity

STEPS = {
    "dense": lambda x, width: layers.Dense(width, activation="gelu")(x),
    "relu": lambda x, width: layers.Dense(width, activation="relu", use_bias=False)(x),
    "einsum": lambda x, width: layers.EinsumDense("btd,de->bte", (None, width), bias_axes="e")(x),
    "gated": lambda x, width: layers.Dense(width, activation="silu")(x) * layers.Dense(width)(x),
    "residual": lambda x, width: x + layers.Dense(x.shape[-1])(layers.Dense(width, "tanh")(x)),
    "concatenate": lambda x, width: layers.Concatenate()([x, layers.Dense(width)(x)]),
    "attention": lambda x, width: layers.MultiHeadAttention(1 + width % 4, 4)(x, x),
    "convolution": lambda x, width: layers.Conv1D(width, 3, padding="same")(x),
    "recurrent": lambda x, width: layers.GRU(width, return_sequences=True)(x),
    "layer norm": lambda x, width: layers.LayerNormalization()(x),
    "batch norm": lambda x, width: layers.BatchNormalization()(x),
    "softmax": lambda x, width: layers.Softmax()(x),
    "dropout": lambda x, width: layers.Dropout(0.25)(x),
    "pool": lambda x, width: layers.MaxPooling1D(2, strides=1, padding="same")(x),
    "transpose": lambda x, width: layers.Permute((2, 1))(x),
}


@parity.case(
    op="Composition",
    steps=st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(3, 24)), max_size=5),
    examples=[{"steps": [("gated", 13), ("transpose", 3), ("batch norm", 3), ("attention", 5)]}],
)
def composition(steps=(("concatenate", 12), ("transpose", 3), ("gated", 12))):
    inputs = keras.Input((6, 12))
    x = layers.Dense(12)(inputs)
    for kind, width in steps:
        x = STEPS[kind](x, width)
    return keras.Model(inputs, layers.Dense(4)(x))
