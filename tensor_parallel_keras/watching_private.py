"""PRIVATE NAMES: what following a model's changes needs to know of Keras' insides.

tests/engine/test_private_names.py fails when one of them moves.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope

from tensor_parallel_keras import keras_private

_SETTINGS_OF_EVERY_LAYER = {
    *("_trainable", "_dtype_policy", "_input_spec", "_remat_mode", "_supports_masking"),
    *("activity_regularizer", "autocast", "supports_jit"),
}
_ADDED_BY_KERAS = {
    *keras_private.LEFT_BY_RUNS,
    *keras_private.LEFT_BY_THE_ENGINE,
    *("_value", "_layout", "_initializer", "_functional", "_self_setattr_tracking"),
    *("_jax_state_synced", "_tracked", "_saved_model_inputs_spec", "_saved_model_arg_spec"),
}
SPARED_FROM_DECAY = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")
TRAINABLE = "_trainable"


@functools.cache
def trainer_state() -> frozenset[str]:
    """The attributes that a model has and a layer lacks."""
    names = vars(keras.Model(name="blank")).keys() - vars(keras.Layer(name="blank")).keys()
    return frozenset(names - {"_compute_loss_has_training_arg"})


@functools.cache
def _bookkeeping() -> frozenset[str]:
    names = vars(keras.Model(name="blank")).keys() | _ADDED_BY_KERAS
    return frozenset(names - _SETTINGS_OF_EVERY_LAYER)


def is_setting(name: str) -> bool:
    """Whether an attribute is the user's to change, and not Keras' own record of something."""
    return name not in _bookkeeping() and not name.startswith(keras_private.CHECKPOINT)


def settings(thing: object) -> dict[str, Any]:
    attributes = keras_private.unsplit_attributes(thing)
    if isinstance(thing, keras.Optimizer):  # the rest is what `build` makes
        return {
            name: value
            for name, value in attributes.items()
            if name in ("_learning_rate", *SPARED_FROM_DECAY)
            or (is_setting(name) and name[0] != "_" and isinstance(value, int | float | str | None))
        }
    skipped = _bookkeeping()
    return {
        name: value
        for name, value in attributes.items()
        if name not in skipped and not name.startswith(keras_private.CHECKPOINT)
    }


def compilation(model: keras.Model) -> tuple[object, object]:
    """Objects that are replaced when the model is compiled again."""
    return vars(model).get("_compile_config"), vars(model).get("optimizer")


def add_weight(layer: keras.Layer, variable: keras.Variable) -> None:
    locked, layer._tracker.locked = layer._tracker.locked, False
    trainable = variable.trainable
    layer._track_variable(variable)
    variable.trainable, layer._tracker.locked = trainable, locked


def inside_a_call() -> bool:
    return in_stateless_scope() or inside_a_layer()


def inside_a_layer() -> bool:
    return global_state.get_global_attribute("current_call_ctx") is not None


def report_assignments(variable: keras.Variable, report: Callable[..., None]) -> None:
    """Call `report(variable, value)` before each assignment."""
    vars(variable)["_direct_assign"] = functools.partial(_assign, report, variable)


def report_attributes(layer: keras.Layer, report: Callable[..., None]) -> None:
    """Call `report(layer, name)` before an attribute is set."""
    vars(layer)["_setattr_hook"] = functools.partial(_set, report, layer)


def _assign(report: Callable[..., None], variable: keras.Variable, value: Any) -> None:
    report(variable, value)
    type(variable)._direct_assign(variable, value)


def _set(report: Callable[..., None], layer: keras.Layer, name: str, value: Any) -> Any:
    if is_setting(name):
        report(layer, name)
    return type(layer)._setattr_hook(layer, name, value)
