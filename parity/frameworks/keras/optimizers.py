"""A model's optimizers, and what its own `train_step` hands to them."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import keras

from parity.frameworks.keras import private
from parity.frameworks.keras.names import named_layers

COMPILED = "optimizer"
"""The name of the optimizer that `compile` was given."""


@dataclass(frozen=True)
class Update:
    """One call of an optimizer's `apply`."""

    optimizer: str
    variables: Sequence[keras.Variable]
    gradients: Sequence[Any]


def optimizers_of(model: keras.Model) -> dict[str, keras.Optimizer]:
    """By the attribute that holds each, such as `optimizer`, `d_optimizer` or `heads:0`."""
    found: dict[int, tuple[str, keras.Optimizer]] = {}
    for path, layer in [("", model), *named_layers(model)]:
        attributes = {COMPILED: None} | private.attributes(layer)  # its name, if it has two
        for name, value in attributes.items():
            for part, each in _entries(value):
                if isinstance(each, keras.Optimizer):
                    found.setdefault(id(each), (f"{path}/{name}{part}".lstrip("/"), each))
    return dict(found.values())


def _entries(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return [(f":{key}", each) for key, each in value.items()]
    return [("", value)]


@contextlib.contextmanager
def withheld(
    model: keras.Model, kept: Callable[[Any], Any] = lambda gradient: gradient
) -> Iterator[list[Update]]:
    """Inside, no optimizer steps: the list gets its gradients, each passed through `kept`."""
    updates: list[Update] = []

    def stand_in(name: str, optimizer: keras.Optimizer) -> Callable[..., None]:
        def apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
            variables = list(trainable_variables or private.optimized_variables(optimizer))
            gradients = [None if each is None else kept(each) for each in grads]
            updates.append(Update(name, variables, gradients))

        return apply

    with contextlib.ExitStack() as stack:
        for name, optimizer in optimizers_of(model).items():
            stack.enter_context(patch.object(optimizer, "apply", stand_in(name, optimizer)))
        yield updates


def gradients_in(updates: Sequence[Update], variables: Sequence[keras.Variable]) -> list[Any]:
    """The sum of each variable's gradients, or None if it was given none."""
    terms: dict[int, list[Any]] = {}
    for update in updates:
        for variable, gradient in zip(update.variables, update.gradients, strict=True):
            if gradient is not None:
                terms.setdefault(id(variable), []).append(gradient)
    return [
        functools.reduce(operator.add, terms[id(each)]) if id(each) in terms else None
        for each in variables
    ]
