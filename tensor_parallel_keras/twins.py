"""The objects of a model beside those of its copy, and how a change gets from one to the other."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from tensor_parallel_keras import keras_private, watching_private
from tensor_parallel_keras.copying import copy_among

Changes = dict[int, set[str]]
"""The names of changed attributes, by the `id()` of their object."""

_ABSENT = object()


class Snapshot:
    """An object's attributes at one time, and what was in the lists and dicts among them."""

    def __init__(self, thing: object) -> None:
        self._thing = thing
        self._values = watching_private.settings(thing)
        self._containers = [
            (name, each, _items(each))
            for name, value in self._values.items()
            for each in _containers(value, set())
        ]
        self.weights, self.layers = _parts(thing)

    def changed(self) -> set[str]:
        now, before = watching_private.settings(self._thing), self._values
        names = {name for name, value in now.items() if before.get(name, _ABSENT) is not value}
        names |= {name for name, each, items in self._containers if not _same(_items(each), items)}
        return names | (before.keys() - now.keys())

    def rebuilt(self) -> bool:
        """Whether a layer has other weights or layers."""
        return not all(map(_same, _parts(self._thing), (self.weights, self.layers)))


class Side:
    """The objects of one of the two models, each with its twin in the other."""

    def __init__(self) -> None:
        self.things: dict[int, Any] = {}
        self.twins: dict[int, Any] = {}
        self.snapshots: dict[int, Snapshot] = {}

    def add(self, thing: object, twin: object) -> None:
        self.things[id(thing)], self.twins[id(thing)] = thing, twin
        if not isinstance(thing, keras_private.GRAPH):
            self.snapshots[id(thing)] = Snapshot(thing)

    def remove(self, thing: object) -> None:
        for each in (self.things, self.twins, self.snapshots):
            del each[id(thing)]

    def variables(self) -> list[tuple[keras.Variable, keras.Variable]]:
        things = self.things.items()
        return [(each, self.twins[key]) for key, each in things if isinstance(each, keras.Variable)]

    def changes(self) -> Changes:
        found = {key: snapshot.changed() for key, snapshot in self.snapshots.items()}
        return {
            key: names for key, names in found.items() if names or self.snapshots[key].rebuilt()
        }


def pair(one: Side, other: Side, pairs: Iterable[tuple[object, object]]) -> None:
    for thing, twin in pairs:
        one.add(thing, twin)
        other.add(twin, thing)


def carry(
    source: Side, target: Side, changes: Changes, read: Callable[[keras.Variable], np.ndarray]
) -> None:
    """Make the changes in the twins too. `read` gives the value of a variable that is new."""
    for key in changes:
        _refuse_new_structure(source, key)
    for key in changes:
        pair(source, target, list(_new_weights(source, target, key, read)))
    values = {}
    for key, names in changes.items():
        now = watching_private.settings(source.things[key])
        values[key] = [(name, now.get(name, _ABSENT)) for name in names]
    known = [(thing, source.twins[key]) for key, thing in source.things.items()]
    copied, new = copy_among(values, known)
    for key, attributes in copied.items():
        _write(source, key, dict(attributes))
        source.snapshots[key] = Snapshot(source.things[key])
    pair(source, target, new)


def _write(source: Side, key: int, attributes: Mapping[str, Any]) -> None:
    thing, twin = source.things[key], source.twins[key]
    for name, value in attributes.items():
        if value is _ABSENT:
            vars(twin).pop(name, None)
        elif isinstance(twin, keras.Variable) and name == watching_private.TRAINABLE:
            twin.trainable = value  # on torch it also sets `requires_grad`
        elif name in watching_private.SPARED_FROM_DECAY:
            keras_private.copy_decay_exclusions(thing, twin, source.variables())
        else:
            vars(twin)[name] = value


def _refuse_new_structure(side: Side, key: int) -> None:
    layer, before = side.things[key], side.snapshots[key]
    weights, layers = _parts(layer)
    if not _same(layers, before.layers):
        change = "has other layers"
    elif not set(map(id, before.weights)) <= set(map(id, weights)):
        change = "has lost or replaced a weight"
    else:
        return
    raise RuntimeError(
        f"{layer.name} {change} since the model was wrapped, so the wrapper and the original model "
        "no longer match. Make such a change before wrapping, or wrap the changed model again."
    )


def _new_weights(
    source: Side, target: Side, key: int, read: Callable[[keras.Variable], np.ndarray]
) -> Iterator[tuple[keras.Variable, keras.Variable]]:
    """Such as LoRA's. The twin may have been given its own already."""
    layer = source.twins[key]
    for weight in _parts(source.things[key])[0]:
        if id(weight) in source.twins:
            continue
        unpaired = (each for each in _parts(layer)[0] if id(each) not in target.twins)
        twin = next((w for w in unpaired if (w.name, w.shape) == (weight.name, weight.shape)), None)
        if twin is None:
            twin = keras_private.copy_variable(weight, read(weight))
            watching_private.add_weight(layer, twin)
        yield weight, twin


def _parts(thing: object) -> tuple[list[keras.Variable], list[keras.Layer]]:
    if not isinstance(thing, keras.Layer):
        return [], []
    return keras_private.own_weights(thing), keras_private.sublayers(thing)


def _containers(value: object, seen: set[int]) -> Iterator[Any]:
    value = keras_private.unwrapped(value)
    if isinstance(value, list | tuple | set | dict) and id(value) not in seen:
        seen.add(id(value))
        if not isinstance(value, tuple):
            yield value
        for item in _items(value):
            yield from _containers(item, seen)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
