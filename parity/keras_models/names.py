"""Stable names for a model's layers, variables and optimizer slots.

A name is the chain of layer names below the root. Keras' own paths repeat in nested models.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence

import keras

from parity.keras_models import private


def named_layers(
    model: keras.Layer, into_built_in: bool = True
) -> Iterator[tuple[str, keras.Layer]]:
    """Each layer below the root, once, parents first."""
    seen = {id(model)}
    taken: set[str] = set()

    def walk(parent: keras.Layer, prefix: str) -> Iterator[tuple[str, keras.Layer]]:
        for layer in private.sublayers(parent):
            if id(layer) in seen or isinstance(layer, keras.layers.InputLayer):
                continue
            seen.add(id(layer))
            if isinstance(parent, keras.Sequential) and _is_inner_graph(parent, layer):
                continue
            taken.add(name := _unique(prefix + layer.name, taken))
            yield name, layer
            built_in = type(layer).__module__.startswith("keras.src.layers.")
            if into_built_in or not built_in:
                yield from walk(layer, f"{name}/")

    return walk(model, "")


def variable_names(model: keras.Layer) -> dict[int, str]:
    """The name of each weight and seed state, by the variable's `id`."""
    names: dict[int, str] = {}
    taken: set[str] = set()
    for prefix, layer in [("", model), *((f"{n}/", each) for n, each in named_layers(model))]:
        own = [(variable, variable.name) for variable in private.own_weights(layer)]
        for variable, name in own + [(state, "seed") for state in private.own_seeds(layer)]:
            if id(variable) not in names:
                names[id(variable)] = _unique(prefix + name, taken)
                taken.add(names[id(variable)])
    return names


def slot_names(
    slots: Sequence[keras.Variable], weights: dict[str, keras.Variable]
) -> dict[str, keras.Variable]:
    """`WEIGHT:SLOT` for each slot, going by the weight's path, with which its name begins."""
    by_prefix: dict[str, list[str]] = {}
    for name, weight in weights.items():
        by_prefix.setdefault(weight.path.replace("/", "_"), []).append(name)
    met: Counter[str] = Counter()
    named: dict[str, keras.Variable] = {}
    for slot in slots:
        name = f"optimizer/{slot.name}"
        for cut in reversed([at for at, letter in enumerate(slot.name) if letter == "_"]):
            if owners := by_prefix.get(slot.name[:cut]):
                # Weights with one path take their slots of each kind in order.
                name = f"{owners[met[slot.name] % len(owners)]}:{slot.name[cut + 1 :]}"
                met[slot.name] += 1
                break
        named[_unique(name, named)] = slot
    return named


def _is_inner_graph(parent: keras.Sequential, layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Model) and all(layer is not each for each in parent.layers)


def _unique(name: str, taken: Container[str]) -> str:
    count, candidate = 1, name
    while candidate in taken:
        count += 1
        candidate = f"{name}~{count}"
    return candidate
