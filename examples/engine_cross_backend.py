"""tensorflow against jax: parity run examples/engine_cross_backend.py

`repeated_ids` fails, through a bug in Keras 3.16. `distinct_ids` is its control.
"""

import keras
import numpy as np

import parity

case = parity.case(op="Embedding", backend="tensorflow", engine="cross-backend")


def lookup(ids):
    table = keras.layers.Embedding(8, 8, name="table")
    model = keras.Sequential([keras.Input((2,), dtype="int32"), table])
    return parity.KerasModel(model, x=np.array(ids, "int32"), optimizer="adam")


@case
def repeated_ids():
    return lookup([[0, 1], [1, 2], [2, 1], [3, 3]])


@case
def distinct_ids():
    return lookup([[0, 1], [2, 3], [4, 5], [6, 7]])
