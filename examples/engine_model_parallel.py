"""Keras' own ModelParallel: parity run examples/engine_model_parallel.py

`misspelt_layout` fails: Keras matches whole paths, and is silent when a pattern matches none.
"""

import keras

import parity

case = parity.case(op="MLP", engine="keras-model-parallel")


def mlp():
    up, down = keras.layers.Dense(32, "gelu", name="up"), keras.layers.Dense(8, name="down")
    return keras.Sequential([keras.Input((8,)), up, down], name="mlp")


@case
def our_plan():
    return mlp()


@case
def own_layout():
    layout = {".*up/kernel": [None, "model"], ".*up/bias": ["model"]}
    return parity.KerasModel(mlp(), layout=layout | {".*down/kernel": ["model", None]})


@case
def misspelt_layout():
    layout = {".*up/kernel": [None, "model"], "down/kernel": ["model", None]}
    return parity.KerasModel(mlp(), layout=layout)


@parity.case(op="MLP", engine="keras-model-parallel", mesh={"batch": 2, "model": 2})
def two_axes():
    layout = {".*up/kernel": ["batch", "model"], ".*down/kernel": ["model", "batch"]}
    return parity.KerasModel(mlp(), layout=layout)
