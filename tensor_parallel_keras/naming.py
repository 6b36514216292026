"""Names for a model's layers and weights that are unique and the same from build to build.

They are the names in the harness's reports, so one that is copied from there works in a layout.
"""

from collections.abc import Container
from dataclasses import dataclass

import keras

from tensor_parallel_keras.keras_private import own_weights, sublayers


@dataclass(frozen=True, eq=False)
class Weight:
    """A variable, the first layer that holds it, and its chain of layer names below the root."""

    name: str
    variable: keras.Variable
    layer: keras.Layer
    former_name: str
    """Its name in release 0.1.0, which layouts may still use: `same_1` for `same~2`."""


def named_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    """Every layer once, parents first. The model itself is named ""."""
    return _layers(model, former=False)


def named_weights(model: keras.Layer) -> list[Weight]:
    """In the order of `model.weights`."""
    current, former = _weights(model, former=False), _weights(model, former=True)
    weights = []
    for variable in model.weights:
        name, layer = current[id(variable)]
        weights.append(Weight(name, variable, layer, former_name=former[id(variable)][0]))
    return weights


def _layers(model: keras.Layer, former: bool) -> dict[str, keras.Layer]:
    layers: dict[str, keras.Layer] = {}
    seen = set()

    def visit(name: str, layer: keras.Layer) -> None:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        name = _unused(name, layers, former)
        layers[name] = layer
        children = sublayers(layer)
        if not former:  # reports leave out input layers, so those must not take a sibling's name
            children.sort(key=lambda child: isinstance(child, keras.layers.InputLayer))
        for child in children:
            visit(_below(name, child.name), child)

    visit("", model)
    return layers


def _weights(model: keras.Layer, former: bool) -> dict[int, tuple[str, keras.Layer]]:
    """Each variable's name and first holder, by its `id()`."""
    found: dict[int, tuple[str, keras.Layer]] = {}
    names: set[str] = set()
    for prefix, layer in _layers(model, former).items():
        for variable in own_weights(layer):
            if id(variable) not in found:
                names.add(name := _unused(_below(prefix, variable.name), names, former))
                found[id(variable)] = name, layer
    return found


def _below(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def _unused(name: str, taken: Container[str], former: bool) -> str:
    candidate, repeat = name, 0
    while candidate in taken:
        repeat += 1
        candidate = f"{name}_{repeat}" if former else f"{name}~{repeat + 1}"
    return candidate
