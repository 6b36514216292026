"""The founding cases: small whole models, and each of their four kinds of layer alone."""

import keras
from _catalogue_parts import WIDTH
from hypothesis import strategies as st
from keras import layers

import parity

widths = st.integers(2, 64)
# A runtime that only splits evenly needs one even axis.
even_widths = st.integers(1, 32).map(lambda half: 2 * half)
lengths = st.integers(1, 12)


def classifier(inputs, features):
    """End in 16 classes, trained with cross-entropy on batches of 32."""
    model = keras.Model(inputs, layers.Dense(16, activation="softmax")(features))
    return parity.KerasModel(model, loss="categorical_crossentropy", batch_size=32)


@parity.case(op="Two-layer MLP", thorough=True, examples=[{"hidden": 13}], hidden=widths)
def two_layer_mlp(hidden=256):
    model = keras.Sequential(
        [keras.Input((16, 64)), layers.Dense(hidden, activation="relu"), layers.Dense(64)]
    )
    return parity.KerasModel(model, loss="mean_squared_error", batch_size=8)


@parity.case(op="Dense with ReLU", thorough=True, examples=[{"units": 13}], units=widths)
def dense_with_relu(units=32):
    model = keras.Sequential([keras.Input((64,)), layers.Dense(units, activation="relu")])
    return parity.KerasModel(model, batch_size=8)


@parity.case(op="Dense classifier", thorough=True, examples=[{"units": 13}], units=widths)
def dense_classifier(units=32):
    inputs = keras.Input((64,))
    return classifier(inputs, layers.Dense(units, activation="relu")(inputs))


@parity.case(
    op="Deep classifier",
    thorough=True,
    examples=[{"units": (26, 13, 7)}],
    units=st.lists(widths, min_size=1, max_size=4).map(tuple),
)
def deep_classifier(units=(128, 64, 32)):
    x = inputs = keras.Input((32,))
    for each in units:
        x = layers.Dense(each, activation="relu")(x)
    return classifier(inputs, x)


@parity.case(op="Einsum classifier", thorough=True, examples=[{"hidden": 13}], hidden=widths)
def einsum_classifier(hidden=512):
    inputs = keras.Input((10, 128))
    x = layers.EinsumDense("btd,de->bte", (None, hidden), activation="relu")(inputs)
    x = layers.EinsumDense("bte,de->btd", (None, 128), activation="relu")(x)
    return classifier(inputs, x)


@parity.case(
    op="Attention classifier",
    thorough=True,
    examples=[{"heads": 3, "key_dim": 6}],
    heads=st.integers(1, 8),
    key_dim=widths,
)
def attention_classifier(heads=4, key_dim=32):
    inputs = keras.Input((10, 32))
    x = layers.MultiHeadAttention(heads, key_dim)(inputs, inputs)
    return classifier(inputs, layers.Dense(32, activation="relu")(x))


def token_classifier(vocabulary, width, dtype):
    inputs = keras.Input((10,), dtype=dtype)
    x = layers.Embedding(vocabulary, width)(inputs)
    return classifier(inputs, layers.Dense(32, activation="relu")(x))


@parity.case(
    op="Embedding classifier",
    thorough=True,
    examples=[{"vocabulary": 50257, "width": 8}],
    vocabulary=st.integers(2, 2000),
    width=even_widths,
)
def embedding_classifier(vocabulary=1000, width=64):
    return token_classifier(vocabulary, width, "int32")


@parity.case(
    op="Embedding classifier",
    thorough=True,
    examples=[{"vocabulary": 50257, "width": 8}],
    vocabulary=st.integers(2, 2000),
    width=even_widths,
)
def embedding_classifier_float_ids(vocabulary=1000, width=64):
    return token_classifier(vocabulary, width, "float32")


@parity.case(
    op="Dense",
    thorough=True,
    examples=[{"units": 13}, {"features": 7, "use_bias": False}],
    features=even_widths,
    units=widths,
    use_bias=st.booleans(),
)
def dense(features=WIDTH, units=WIDTH, use_bias=True):
    model = keras.Sequential([keras.Input((features,)), layers.Dense(units, use_bias=use_bias)])
    return parity.KerasModel(model)


@parity.case(
    op="EinsumDense",
    thorough=True,
    examples=[{"units": 13}],
    length=lengths,
    features=even_widths,
    units=widths,
)
def einsum_dense(length=5, features=WIDTH, units=32):
    layer = layers.EinsumDense("btd,de->bte", (None, units), bias_axes="e")
    return parity.KerasModel(keras.Sequential([keras.Input((length, features)), layer]))


@parity.case(
    op="MultiHeadAttention",
    thorough=True,
    examples=[{"heads": 3}, {"heads": 2, "key_dim": 5, "features": 13}],
    length=st.integers(2, 12),
    features=even_widths,
    heads=st.integers(1, 8),
    key_dim=st.integers(1, 16),
)
def multi_head_attention(length=5, features=WIDTH, heads=4, key_dim=8):
    inputs = keras.Input((length, features))
    outputs = layers.MultiHeadAttention(heads, key_dim)(inputs, inputs)
    return parity.KerasModel(keras.Model(inputs, outputs))


@parity.case(
    op="Embedding",
    thorough=True,
    examples=[{"vocabulary": 50257}, {"width": 13}],
    length=lengths,
    vocabulary=st.integers(2, 2000),
    width=even_widths,
)
def embedding(length=5, vocabulary=48, width=WIDTH):
    inputs = keras.Input((length,), dtype="int32")
    return parity.KerasModel(keras.Model(inputs, layers.Embedding(vocabulary, width)(inputs)))
