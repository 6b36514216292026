"""Ways to put a model together."""

import keras
from _catalogue_parts import WIDTH, chain, flags, sizes
from hypothesis import strategies as st
from keras import layers, ops

import parity

odd_units = [{"units": 13}]


@parity.case(op="Composed model", examples=odd_units, units=sizes)
def composed_model(units=WIDTH):
    """A nested model, half frozen, shared by two inputs and two outputs."""
    up = layers.Dense(units, activation="tanh")
    tower = chain((WIDTH,), up, layers.Dense(WIDTH, trainable=False))
    inputs = [keras.Input((WIDTH,), name="left"), keras.Input((WIDTH,), name="right")]
    left, right = map(tower, inputs)
    return keras.Model(inputs, [left * right, layers.Dense(8)(right)])


@parity.case(op="Composed model", examples=odd_units, units=sizes, uses=st.integers(2, 3))
def shared_layer(units=WIDTH, uses=2):
    """One kernel is fed by a split activation in one place and by a whole one in another."""
    x = inputs = keras.Input((units,))
    shared = layers.Dense(units, activation="tanh")
    for _ in range(uses):
        x = shared(x)
    return keras.Model(inputs, layers.Dense(WIDTH)(x))


@parity.case(op="Composed model", examples=odd_units, units=sizes)
def frozen_layer(units=WIDTH):
    """Gradients pass through frozen layers, whose weights and statistics must not move."""
    return chain(
        (WIDTH,),
        layers.Dense(units, activation="tanh"),
        layers.Dense(WIDTH, trainable=False),
        layers.BatchNormalization(trainable=False),
    )


@parity.case(op="Composed model", examples=odd_units, units=sizes)
def nested_model(units=WIDTH):
    """A pair spans two inner models, whose layers have the same name."""
    first = chain((WIDTH,), layers.Dense(units, activation="tanh", name="inner"))
    hidden = keras.Input((units,))
    second = keras.Model(hidden, layers.Dense(WIDTH, name="inner")(hidden))
    return chain((WIDTH,), first, second)


class Gain(layers.Layer):
    """A layer with a weight that no rule knows."""

    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:], initializer="ones")

    def call(self, x):
        return self.gain * x


class Network(keras.Model):
    """It has no config: it is given an object that Keras can't serialise."""

    def __init__(self, units, mix):
        super().__init__()
        self.mix = mix
        self.up, self.gain, self.down = layers.Dense(units), Gain(), layers.Dense(WIDTH)

    def build(self, shape):
        self.up.build(shape)
        self.gain.build(self.up.compute_output_shape(shape))
        self.down.build(self.up.compute_output_shape(shape))

    def call(self, x):
        return x + self.down(self.mix(self.gain(self.up(x))))


@parity.case(
    op="Subclassed model", examples=[*odd_units, {"pairable": False}], units=sizes, pairable=flags
)
def subclassed_model(units=WIDTH, pairable=True):
    """A running sum along the hidden axis must keep the planner from treating it as elementwise."""
    model = Network(units, ops.tanh if pairable else lambda x: ops.cumsum(x, axis=-1))
    model.build((None, WIDTH))
    return model


@parity.case(op="Composed model", examples=odd_units, units=sizes)
def dict_model(units=WIDTH):
    inputs = {
        "features": keras.Input((WIDTH,), name="features"),
        "token": keras.Input((), dtype="int32", name="token"),
    }
    x = layers.Dense(units)(inputs["features"]) + layers.Embedding(WIDTH, units)(inputs["token"])
    outputs = {
        "label": layers.Dense(8, activation="softmax", name="label")(x),
        "score": layers.Dense(1, name="score")(x),
    }
    loss = {"label": "categorical_crossentropy", "score": "mean_squared_error"}
    return parity.KerasModel(keras.Model(inputs, outputs), loss=loss)
