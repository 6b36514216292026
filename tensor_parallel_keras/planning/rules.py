"""The ways in which each kind of layer can be split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras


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


def splits_of(layer: keras.Layer) -> Sequence[Split] | None:
    """None where the layer's class has no rule."""
    rule = next((_rules[cls] for cls in type(layer).__mro__ if cls in _rules), None)
    return rule(layer) if rule and layer.built else None


def _kernel_axes(axis: int, rank: int, name: str = "kernel") -> dict[str, int]:
    """A kernel's axis, and the same axis of the LoRA factors whose product is added to it."""
    factor = "b" if axis == rank - 1 else "a"
    return {name: axis, f"lora_{name}_{factor}": -1 if factor == "b" else axis}


@register_rule(keras.layers.Dense)
def _dense(layer: Any) -> list[Split]:
    return [
        Split({**_kernel_axes(1, 2), "bias": 0}, "by column", output_axis=-1),
        Split(_kernel_axes(0, 2), "by row", input_axis=-1),
    ]


@register_rule(keras.layers.EinsumDense)
def _einsum_dense(layer: Any) -> list[Split]:
    """Of several new or summed axes, the outermost in the activation holds the heads."""
    operands, output = layer.equation.replace(" ", "").split("->")
    source, kernel = operands.split(",")
    new = [letter for letter in output if letter in kernel and letter not in source]
    kept = [letter for letter in output if letter in kernel and letter in source]
    summed = [letter for letter in source if letter in kernel and letter not in output]

    def split(letter: str, reason: str, group: list[str], last_resort: bool = False) -> Split:
        axes = _kernel_axes(kernel.index(letter), len(kernel))
        if letter in (layer.bias_axes or ""):
            # The bias spans the output from its first bias axis on, with ones in the gaps.
            letters = output.replace(".", "")
            axes["bias"] = letters.index(letter) - min(map(letters.index, layer.bias_axes))
        ends = _position(letter, source), _position(letter, output)
        return Split(axes, reason, *ends, even=len(group) > 1, last_resort=last_resort)

    def kind(group: list[str], single: str) -> str:
        return f"{single}, on whole heads" if len(group) > 1 else single

    return [
        *(split(letter, f"by axis {letter!r} of the equation", kept) for letter in kept),
        *(split(letter, kind(new, "by column"), new) for letter in new[:1]),
        *(split(letter, kind(summed, "by row"), summed) for letter in summed[:1]),
        *(split(letter, "by an inner column axis", new, True) for letter in new[1:]),
        *(split(letter, "by an inner row axis", summed, True) for letter in summed[1:]),
    ]


def _position(letter: str, term: str) -> int | None:
    """The axis of a letter, counted from the end unless an ellipsis follows it."""
    if letter not in term:
        return None
    index = term.index(letter)
    return index if "." in term[index:] else index - len(term)


@register_rule(keras.layers.Embedding)
def _embedding(layer: Any) -> list[Split]:
    by_vocabulary = {**_kernel_axes(0, 2, "embeddings"), "reverse_embeddings": 1}
    by_width = {**_kernel_axes(1, 2, "embeddings"), "reverse_embeddings": 0}
    return [
        Split(by_vocabulary, "by vocabulary"),
        Split(by_width, "by width", output_axis=-1, last_resort=True),
    ]
