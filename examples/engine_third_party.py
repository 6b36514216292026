"""An engine of your own: Keras' DataParallel, in four lines.

parity run examples/engine_third_party.py --engine examples/engine_third_party.py:ENGINE
"""

import parity


def wrap(model, world_size):
    import keras

    devices = keras.distribution.list_devices()[:world_size]
    keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    return copy


ENGINE = parity.Engine.wrapping("data-parallel", wrap, shards=False, backends=("jax",))


@parity.case
def mlp():
    from keras import Input, Sequential, layers

    return Sequential([Input((8,)), layers.Dense(16, "gelu"), layers.Dense(4)])
