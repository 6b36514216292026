"""A model's inputs, as it declares them or as a user supplies them."""

from typing import Any

import keras
import numpy as np

from parity.core.errors import CaseError
from parity.frameworks.keras import optimizers, private, train_step


def input_specs(model: keras.Model) -> Any:
    """Symbolic tensors, nested as the model takes them."""
    if isinstance(model, keras.Sequential) and model.built and getattr(model, "inputs", None):
        return model.inputs[0] if len(model.inputs) == 1 else model.inputs
    if getattr(model, "inputs", None):
        specs = model.input
        return specs[0] if isinstance(specs, list) and len(specs) == 1 else specs
    config = (model.get_build_config() or {}) if model.built else {}
    if not (shapes := config.get("input_shape")):
        raise CaseError(
            f"{model.name} does not say what it takes: begin it with keras.Input, call it once, or "
            "return parity.KerasModel(model, x=...)"
        )
    return keras.tree.map_shape_structure(lambda shape: keras.KerasTensor(shape), shapes)


def as_arrays(nest: Any) -> Any:
    """NumPy arrays in 32 bits, as Keras would make them. A list of numbers is one array."""
    if isinstance(nest, dict):
        return {key: as_arrays(each) for key, each in nest.items()}
    if isinstance(nest, list | tuple) and not all(map(np.isscalar, keras.tree.flatten(nest))):
        return [as_arrays(each) for each in nest]
    array = keras.ops.convert_to_numpy(nest) if keras.ops.is_tensor(nest) else np.asarray(nest)
    if array.dtype.kind in "OSU":
        raise CaseError(f"inputs and targets must be arrays of numbers, not {type(nest).__name__}")
    narrow = {"float64": "float32", "int64": "int32"}.get(array.dtype.name)
    return np.array(array, dtype=narrow)


def finish_building(model: keras.Model, x: Any, y: Any, dtype: str) -> None:
    layers = private.all_layers(model)
    if train_step.overrides(model, "train_step") and not train_step.overrides(model, "call"):
        model.built = True  # Keras sets this in a call, and saves no model without it
        if x is not None and not all(layer.built for layer in layers):
            with optimizers.withheld(model):
                train_step.fit_once(model, (as_arrays(x), y if y is None else as_arrays(y), None))
    elif x is not None and not all(layer.built for layer in layers):
        model(as_arrays(x))
    # A model that was loaded, and not built under the policy, takes no notice of it.
    if dtype.startswith("mixed_") and all(each.dtype_policy.name != dtype for each in layers):
        for layer in layers:
            is_input = isinstance(layer, keras.layers.InputLayer)
            if layer.dtype_policy.name == "float32" and not is_input:
                layer.dtype_policy = dtype
