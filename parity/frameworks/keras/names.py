"""Stable names for a model's layers, variables and optimizer slots.

A name is the chain of layer names below the root. Keras' own paths repeat in nested models.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

import keras

from parity.core.keys import Key, Role
from parity.frameworks.keras import private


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


def variable_keys(model: keras.Layer) -> dict[int, Key]:
    """The key of each weight and seed state, by the variable's `id`."""
    keys: dict[int, Key] = {}
    taken: set[str] = set()
    trainable = set(map(id, model.trainable_variables))
    for path, layer in [("", model), *named_layers(model)]:
        own: list[tuple[keras.Variable, str, Role]] = [
            (each, each.name, "weight" if id(each) in trainable else "buffer")
            for each in private.own_weights(layer)
        ]
        own += [(each, "seed", "seed") for each in private.own_seeds(layer)]
        for variable, name, role in own:
            if id(variable) not in keys:
                taken.add(name := _unique(f"{path}/{name}" if path else name, taken))
                keys[id(variable)] = Key.of_variable(name, path, role)
    return keys


def slots_by_key(
    optimizer: keras.Optimizer, weights: Mapping[Key, keras.Variable]
) -> dict[Key, keras.Variable]:
    """A slot's weight is known by its path, with which the slot's name begins."""
    by_prefix: dict[str, list[Key]] = {}
    for key, weight in weights.items():
        by_prefix.setdefault(weight.path.replace("/", "_"), []).append(key)
    met: Counter[str] = Counter()
    taken: set[str] = set()
    found = {}
    named = [(each.name, each) for each in optimizer.variables] + private.untracked_slots(optimizer)
    for name, slot in named:
        key = Key.of_variable(f"optimizer/{name}", "optimizer", "slot")
        for cut in reversed([at for at, letter in enumerate(name) if letter == "_"]):
            if owners := by_prefix.get(name[:cut]):
                # Weights with one path take their slots of each kind in order.
                key = owners[met[name] % len(owners)].slot(name[cut + 1 :])
                met[name] += 1
                break
        taken.add(unique := _unique(key.name, taken))
        found[replace(key, name=unique)] = slot
    return found


def backward_order(weights: Iterable[Key], outputs: Iterable[Key]) -> list[Key]:
    """Weights in the order in which a backward pass finishes them, given the layers' outputs."""
    position = {key.layer: index for index, key in reversed(list(enumerate(outputs)))}

    def place(weight: Key) -> int:
        """Of its layer, or of the nearest around that whose output is captured."""
        path = weight.layer
        while path and path not in position:
            path = path.rpartition("/")[0]
        return position.get(path, -1)

    return sorted(weights, key=place)[::-1]


def _is_inner_graph(parent: keras.Sequential, layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Model) and all(layer is not each for each in parent.layers)


def _unique(name: str, taken: Container[str]) -> str:
    count, candidate = 1, name
    while candidate in taken:
        count += 1
        candidate = f"{name}~{count}"
    return candidate
