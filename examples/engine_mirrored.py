"""tf.distribute through fit: parity run examples/engine_mirrored.py

Two cases fail, each beside a control that passes. `clipped` is a bug in Keras 3.16.
"""

import keras

import parity

case = parity.case(backend="tensorflow", engine="mirrored")


def dense(*more):
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, name="dense"), *more])


@case
def clipped():
    return parity.KerasModel(dense(), optimizer=keras.optimizers.SGD(1.0, global_clipnorm=0.1))


@case
def unclipped():
    return parity.KerasModel(dense(), optimizer=keras.optimizers.SGD(1.0))


@case
def batch_norm():
    return dense(keras.layers.BatchNormalization(name="norm"))


@case
def synchronized_batch_norm():
    return dense(keras.layers.BatchNormalization(name="norm", synchronized=True))
