"""keras-hub's own layouts under ModelParallel: parity run examples/engine_hub_layouts.py"""

import keras_hub

import parity

case = parity.case(engine="keras-model-parallel", backend="jax", mesh={"batch": 2, "model": 2})


@case
def gemma():
    model = keras_hub.models.GemmaBackbone(48, 1, 4, 2, 16, 48, head_dim=4)
    return parity.KerasModel(model, layout=model.get_layout_map)


@case
def llama3():
    model = keras_hub.models.Llama3Backbone(48, 1, 4, 16, 48, 2)
    return parity.KerasModel(model, layout=model.get_layout_map)
