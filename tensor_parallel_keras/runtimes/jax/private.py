"""PRIVATE NAMES: all that the jax runtime knows of the insides of Keras and jax.

tests/engine/test_private_names.py fails when one of them moves.
"""

from typing import Any

import keras


def layout_of(variable: keras.Variable) -> Any:
    return variable._layout


def place(variable: keras.Variable, value: Any) -> None:
    """Store `value` as it is. Later assignments and new optimizer slots follow its sharding."""
    variable._layout = value.sharding
    variable._value = value


def operands(tensor: Any) -> list[Any]:
    """The tracers from which a tracer was computed."""
    equation = getattr(tensor, "parent", None)
    return equation.in_tracers if equation else []
