"""What a rule is, and the register of them. Keras' own layers have theirs in `layer_rules`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from tensor_parallel_keras.keras_private import own_weights


@dataclass(frozen=True)
class Split:
    """One way to split a layer's own weights.

    `axes` gives the split axis by variable name. Weights that it leaves out are replicated, and
    names that the layer lacks are ignored. `input_axis` is the axis of the layer's first input that
    this way consumes in shards, and `output_axis` the axis of its output that it leaves in shards;
    None means whole. So a column split has only an output axis, and a row split only an input axis.

    `even` marks an axis that should not be cut unevenly while there is another way, and
    `last_resort` one that should not be chosen just to make a pair.
    """

    axes: Mapping[str, int]
    reason: str
    input_axis: int | None = None
    output_axis: int | None = None
    even: bool = False
    last_resort: bool = False


Rule = Callable[[Any], Sequence[Split]]
_rules: dict[type, Rule] = {}
_hub_rules: dict[str, Rule] = {}


def register_rule(*classes: type) -> Callable[[Rule], Rule]:
    """Decorate a function that lists, best first, the `Split`s of a built layer of these classes.

    Subclasses inherit the rule. A later rule for the same class replaces the earlier one.
    """
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, keras.Layer)):
            raise TypeError(f"Use @register_rule(LayerClass); {cls!r} is not a Keras layer class.")

    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(classes, rule))
        return rule

    return register


def register_hub_rule(*names: str) -> Callable[[Rule], Rule]:
    """For keras-hub's layers, by class name: it exports few of them, and may not be installed."""

    def register(rule: Rule) -> Rule:
        _hub_rules.update(dict.fromkeys(names, rule))
        return rule

    return register


def _rule_of(cls: type) -> Rule | None:
    in_hub = cls.__module__.startswith("keras_hub.")
    return _rules.get(cls) or (_hub_rules.get(cls.__name__) if in_hub else None)


def splits_of(layer: keras.Layer) -> Sequence[Split] | None:
    """None where the layer's class has no rule."""
    rule = next(filter(None, map(_rule_of, type(layer).__mro__)), None)
    return rule(layer) if rule and layer.built else None


def main_weight(layer: keras.Layer) -> keras.Variable | None:
    """The weight whose axis tells a layer's splits apart: the first that its rule mentions."""
    weights = {weight.name: weight for weight in own_weights(layer)}
    names = (name for split in splits_of(layer) or () for name in split.axes)
    return next((weights[name] for name in names if name in weights), None)


def axis_in(split: Split, weight: keras.Variable) -> int | None:
    """The axis, counted from the front, on which `split` cuts `weight`."""
    axis = split.axes.get(weight.name)
    if axis is not None and not -weight.ndim <= axis < weight.ndim:
        raise ValueError(
            f"A rule splits axis {axis} of {weight.path}, whose shape is {tuple(weight.shape)}."
        )
    return None if axis is None else axis % weight.ndim


def split_in_use(layer: keras.Layer, axes: Mapping[int, int | None]) -> Split | None:
    """The split that best agrees with `axes`, each weight's split axis by its `id()`."""
    weights = own_weights(layer)

    def agreement(split: Split) -> tuple[int, int]:
        same = [w for w in weights if axis_in(split, w) == axes[id(w)]]
        return sum(math.prod(w.shape) for w in same if axes[id(w)] is not None), len(same)

    best = max(splits_of(layer) or (), key=agreement, default=None)
    return best if best and agreement(best)[0] else None
