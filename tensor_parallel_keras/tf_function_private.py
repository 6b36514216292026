"""PRIVATE NAMES: what a copy of a model must know of the `tf.function`s that its layers hold.

A trace is bound to the variables that it was made with, so a plain copy would go on computing with
the original's. TensorFlow is imported only where it made the function.
tests/engine/test_tensorflow_functions.py fails when one of these names moves.
"""

import copy
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import keras

_FROM_TRACING = (
    "_created_variables",
    "_descriptor_cache",
    "_function_cache",
    "_function_captures",
    "_lock",
    "_no_variable_creation_config",
    "_variable_creation_config",
)


def is_function(thing: Any) -> bool:
    """Whether it is a `tf.function`, which can trace its Python code again."""
    return _is_a(thing, "PolymorphicFunction")


def is_trace(thing: Any) -> bool:
    """Whether it is a concrete function, which is all that a SavedModel keeps."""
    return _is_a(thing, "ConcreteFunction")


def is_weak_self(thing: Any) -> bool:
    """Whether it stands for `self` in a method under `tf.function`."""
    return _is_a(thing, "TfMethodTarget")


def is_part_of_a_function(thing: Any) -> bool:
    return is_function(thing) or is_trace(thing) or is_weak_self(thing)


def _is_a(thing: Any, name: str) -> bool:
    bases = type(thing).__mro__
    return any(b.__name__ == name and b.__module__.startswith("tensorflow.") for b in bases)


def untraced_attributes(function: Any) -> dict[str, Any]:
    """Its attributes as they were before its first call."""
    import tensorflow as tf

    fresh = vars(tf.function(lambda: None))
    attributes = vars(function) | {name: fresh[name] for name in _FROM_TRACING}
    attributes.pop("_concrete_variable_creation_fn", None)
    return attributes


def weak_self(thing: Any) -> weakref.ref:
    return thing.weakrefself_target__


def with_self(thing: Any, target: weakref.ref) -> Any:
    return type(thing)(target, thing.weakrefself_func__())


def captures(trace: Any) -> list[Any]:
    """What it takes besides its arguments: the handles of variables, among other things."""
    return list(trace._captured_inputs)


def rebound(trace: Any, variables: Mapping[int, keras.Variable]) -> Any:
    """The same graph, on the variables that are given for the ids of those it captured, or of
    their handles."""
    result = copy.copy(trace)

    def capture(old: Any) -> Any:
        rebound_before = isinstance(old, functools.partial) and old.func is _handle
        key = id(old.args[0] if rebound_before else old)
        return functools.partial(_handle, variables[key]) if key in variables else old

    result.set_external_captures(list(map(capture, captures(trace))))
    return result


def _handle(variable: keras.Variable) -> Any:
    """Asked at each call, because moving a variable to the mesh gives it another handle."""
    from tensorflow.python.ops.resource_variable_ops import variable_accessed

    variable_accessed(variable._value)  # or no tape would watch it
    return variable._value.handle
