"""A user's cases. The tests copy this to cases.py; under this name pytest leaves it alone."""

import numpy as np
from hypothesis import strategies as st

import parity


@parity.case(backend="jax")
def mlp():
    import keras

    class Twins(keras.Layer):
        def __init__(self):
            super().__init__(name="twins")
            self.up = keras.layers.Dense(8, "tanh", use_bias=False, name="same")
            self.down = keras.layers.Dense(4, use_bias=False, name="same")

        def call(self, x):
            return self.down(self.up(x))

    return parity.KerasModel(keras.Sequential([keras.Input((6,)), Twins()]), loss="mse")


@parity.case(op="Sum", backend="jax", width=st.integers(1, 50), examples=[{"width": 13}])
def row_sums(width=12):
    def candidate(t, world):  # drops the columns that are left over
        return {"sums": t["x"][:, : width // world.size * world.size].sum(axis=1)}

    x = np.random.default_rng(0).uniform(1, 2, (4, width)).astype("float32")
    return parity.Pair({"x": x}, lambda t: {"sums": t["x"].sum(axis=1)}, candidate)
