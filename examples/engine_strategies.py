"""The other tf.distribute strategies that run on a CPU: parity run examples/engine_strategies.py"""

import keras

import parity


@parity.case(engine=["one-device", "central-storage", "multi-worker"])
def mlp():
    layers = [keras.layers.Dense(16, "gelu"), keras.layers.Dense(4)]
    return keras.Sequential([keras.Input((8,)), *layers])
