"""Correct models on which a tolerance is most likely to raise a false alarm."""

import keras
from keras import layers

import parity


@parity.case(op="Wide ReLU", examples=[{"width": 2048, "depth": 1}])
def wide_relu(width=1024, depth=4):
    x = inputs = keras.Input((64,))
    for _ in range(depth):
        x = x + layers.Dense(64)(layers.Dense(width, activation="relu")(x))
    return parity.KerasModel(keras.Model(inputs, x), batch_size=64)


@parity.case(op="Wide max-pooling")
def wide_max_pooling(width=1024):
    stack = [layers.Dense(width, activation="relu"), layers.MaxPooling1D(2)]
    stack += [layers.GlobalMaxPooling1D(), layers.Dense(12)]
    return parity.KerasModel(keras.Sequential([keras.Input((16, 24)), *stack]), batch_size=16)


@parity.case(op="Long sums")
def batch_statistics_of_images(size=64):
    stack = [layers.Conv2D(12, 3, activation="tanh"), layers.BatchNormalization()]
    stack += [layers.GlobalAveragePooling2D(), layers.Dense(12)]
    return keras.Sequential([keras.Input((size, size, 3)), *stack])


@parity.case(op="24 layers")
def deep_relu(width=48):
    stack = [layers.Dense(width, "relu", kernel_initializer="he_normal") for _ in range(23)]
    return keras.Sequential([keras.Input((width,)), *stack, layers.Dense(12)])


@parity.case(op="24 layers")
def deep_residual(width=24):
    x = inputs = keras.Input((4, width))
    for _ in range(12):
        hidden = layers.Dense(2 * width, activation="gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(hidden)
    return keras.Model(inputs, x)


@parity.case(op="Saturated softmax", examples=[{"scale": 30.0}])
def saturated_softmax(scale=8.0):
    stack = [layers.Dense(48, "tanh"), layers.Dense(24), layers.Rescaling(scale), layers.Softmax()]
    model = keras.Sequential([keras.Input((24,)), *stack])
    return parity.KerasModel(model, loss="categorical_crossentropy", batch_size=16)


@parity.case(op="Saturated softmax")
def saturated_attention(scale=6.0):
    inputs = keras.Input((8, 24))
    loud = layers.Rescaling(scale)(inputs)
    return keras.Model(inputs, layers.MultiHeadAttention(12, 4)(loud, inputs, loud))


@parity.case(op="Zero gradient", examples=[{"units": 12}])
def bias_before_batch_norm(units=1):
    stack = [layers.Dense(24, "tanh"), layers.Dense(units), layers.BatchNormalization()]
    return keras.Sequential([keras.Input((24,)), *stack])


@parity.case(op="Zero gradient", examples=[{"tokens": 1}])
def attention_key_bias(tokens=6):
    inputs = keras.Input((tokens, 24))
    return keras.Model(inputs, layers.MultiHeadAttention(12, 4)(inputs, inputs))
