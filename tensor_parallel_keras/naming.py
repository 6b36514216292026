"""Names for a model's layers and weights that are unique and the same from build to build."""

from dataclasses import dataclass

import keras

from tensor_parallel_keras.keras_private import own_weights, sublayers


@dataclass(frozen=True, eq=False)
class Weight:
    """A variable, the first layer that holds it, and its chain of layer names below the root."""

    name: str
    variable: keras.Variable
    layer: keras.Layer


def named_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    """Every layer once, parents first. The model itself is named ""."""
    layers: dict[str, keras.Layer] = {}
    seen = set()

    def visit(name: str, layer: keras.Layer) -> None:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        name = _unused(name, layers)
        layers[name] = layer
        for child in sublayers(layer):
            visit(_below(name, child.name), child)

    visit("", model)
    return layers


def named_weights(model: keras.Layer) -> list[Weight]:
    """In the order of `model.weights`."""
    found: dict[int, Weight] = {}
    names: dict[str, None] = {}
    for prefix, layer in named_layers(model).items():
        for variable in own_weights(layer):
            if id(variable) not in found:
                name = _unused(_below(prefix, variable.name), names)
                names[name] = None
                found[id(variable)] = Weight(name, variable, layer)
    return [found[id(variable)] for variable in model.weights]


def _below(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def _unused(name: str, taken: dict) -> str:
    candidate, count = name, 0
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate
