"""Layers that hold another framework's code and weights. Each exists on its own backend."""

import tempfile

from _catalogue_parts import WIDTH, behind_dense, chain, sizes
from keras import config, layers

import parity


@parity.case(op="TorchModuleWrapper", backend="torch", examples=[{"units": 13}], units=sizes)
def torch_module_wrapper(units=WIDTH):
    import torch

    linear = torch.nn.Linear(units, WIDTH)
    # Under a mixed policy Keras would cast the input, but not the module.
    wrapper = layers.TorchModuleWrapper(linear, output_shape=(None, WIDTH), dtype="float32")
    return behind_dense(units, wrapper)


@parity.case(op="JaxLayer", backend="jax", examples=[{"units": 13}], units=sizes)
def jax_layer(units=WIDTH):
    import jax

    def project(params, inputs):
        return jax.numpy.tanh(inputs @ params["kernel"])

    kernel = jax.random.normal(jax.random.key(0), (units, WIDTH), "float32") / units**0.5
    return behind_dense(units, layers.JaxLayer(project, params={"kernel": kernel}))


@parity.case(op="TFSMLayer", backend="tensorflow", examples=[{"units": 13}], units=sizes)
def saved_model_layer(units=WIDTH):
    folder = tempfile.TemporaryDirectory()
    chain((units,), layers.Dense(WIDTH, "tanh")).export(folder.name, verbose=False)
    layer = layers.TFSMLayer(folder.name, dtype=config.floatx())  # the type it was exported for
    layer.folder = folder  # kept while the layer lives: a saved copy of the layer only names it
    return behind_dense(units, layer)
