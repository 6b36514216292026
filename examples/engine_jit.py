"""Compiled against eager, on each backend: parity run examples/engine_jit.py"""

import keras

import parity


@parity.case(engine="jit")
def dense():
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, "gelu")])
