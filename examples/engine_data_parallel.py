"""Keras' own DataParallel: parity run examples/engine_data_parallel.py

`batch_norm` passes on jax and fails on torch, where each replica takes its own statistics.
"""

import keras

import parity

case = parity.case(engine="keras-data-parallel")


@case
def mlp():
    layers = [keras.layers.Dense(16, "gelu"), keras.layers.Dense(4)]
    return keras.Sequential([keras.Input((8,)), *layers])


@case
def batch_norm():
    layers = [keras.layers.Dense(16), keras.layers.BatchNormalization(name="norm")]
    return keras.Sequential([keras.Input((8,)), *layers])
