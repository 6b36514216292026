"""Subjects for the tests of the engines. Only workers import it."""

import keras
import numpy as np

import parity


def mlp():
    up, down = keras.layers.Dense(16, "gelu", name="up"), keras.layers.Dense(8, name="down")
    return keras.Sequential([keras.Input((8,)), up, down], name="mlp")


def uneven_batch():
    return parity.KerasModel(mlp(), batch_size=9)


class Positions(keras.Layer):
    """Its output has no batch axis, though the first is as long as a replica's share."""

    def build(self, shape):
        self.table = self.add_weight((4, 8), "random_normal", name="table")

    def call(self, ids):
        return self.table * 2


class Tagger(keras.Model):
    """Integer inputs, two outputs, a shared layer, an unused weight and a loop."""

    def __init__(self):
        super().__init__(name="tagger")
        self.embed = keras.layers.Embedding(12, 8, name="embed")
        self.positions = Positions(name="positions")
        self.mix = keras.layers.Dense(8, name="mix")
        self.rnn = keras.layers.SimpleRNN(8, name="rnn")
        self.unused = self.add_weight((8,), name="unused")

    def call(self, inputs):
        x = self.embed(inputs["ids"]) + self.positions(inputs["ids"])
        x = self.mix(self.mix(keras.ops.where(inputs["keep"][..., None] > 0, x, 0)))
        return {"tags": x, "summary": self.rnn(x)}


def tagger():
    rng = np.random.default_rng(0)
    x = {"ids": rng.integers(12, size=(8, 4)), "keep": rng.integers(4, size=(8, 4))}
    return parity.KerasModel(Tagger(), x=x)


def eager_only():
    model = mlp()
    model.get_layer("up").supports_jit = False
    return model


def hidden_from_torch_compile():
    import torch

    class Hidden(keras.layers.Dense):
        @torch.compiler.disable
        def call(self, x):
            return super().call(x)

    return keras.Sequential([keras.Input((8,)), Hidden(8)])


def wrong_on_tensorflow():
    scale = 1.001 if keras.backend.backend() == "tensorflow" else 1.0
    layers = [keras.layers.Dense(8), keras.layers.Rescaling(scale, name="scale")]
    return keras.Sequential([keras.Input((8,)), *layers])


def wrong_when_traced():
    import jax

    def scale(x):
        return x * (1.001 if isinstance(jax.numpy.ones(()) + 0, jax.core.Tracer) else 1.0)

    layer = keras.layers.Lambda(scale, lambda shape: shape, name="scale")
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), layer])


def layout_map():
    """On a mesh of its own, with a pattern for a layer's output."""
    mesh = keras.distribution.DeviceMesh((2, 2), ["data", "tp"], [f"cpu:{i}" for i in range(4)])
    layout = keras.distribution.LayoutMap(mesh)
    layout[".*/kernel"] = ("data", "tp")
    layout[".*up/output"] = ("data", "tp")
    return parity.KerasModel(mlp(), layout=layout)


def clipped_adam():
    return parity.KerasModel(mlp(), optimizer=keras.optimizers.Adam(0.01, global_clipnorm=0.1))


def sums_its_micro_batches():
    class Summing(keras.optimizers.SGD):
        def apply(self, gradients, variables=None):
            count = self.gradient_accumulation_steps or 1
            return super().apply([each * count for each in gradients], variables)

    return parity.KerasModel(mlp(), optimizer=Summing(0.1))


def batch_norm():
    norm = keras.layers.BatchNormalization(name="norm")
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), norm])


def summed_loss():
    return parity.KerasModel(mlp(), loss=keras.losses.MeanSquaredError(reduction="sum"))


def scheduled():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    return parity.KerasModel(mlp(), optimizer=keras.optimizers.SGD(schedule))


def own_train_step():
    class Model(keras.Sequential):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    return Model([keras.Input((8,)), keras.layers.Dense(8)])


def scaled_in_place():
    class Block(keras.Layer):
        def build(self, shape):
            self.dense = keras.layers.Dense(8, name="dense")
            self.dense.build(shape)

        def call(self, x):
            return self.dense(x)

    def triple(y):
        y *= 3
        return y

    layers = [Block(name="block"), keras.layers.Lambda(triple, lambda shape: shape)]
    return keras.Sequential([keras.Input((8,)), *layers])
