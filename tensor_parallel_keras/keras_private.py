"""PRIVATE NAMES: all that the backend-neutral engine knows of Keras' insides.

tests/engine/test_private_names.py fails when one of them moves.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from typing import Any

import keras
from keras.src.backend import compute_output_spec as run_abstractly
from keras.src.backend.common import get_keras_mask as get_mask
from keras.src.backend.common import set_keras_mask as set_mask
from keras.src.layers.rnn.conv_lstm import ConvLSTMCell
from keras.src.ops.node import Node
from keras.src.ops.symbolic_arguments import SymbolicArguments
from keras.src.utils.tracking import Tracker

__all__ = ["ConvLSTMCell", "get_mask", "run_abstractly", "set_mask"]

STRUCTURE = (
    keras.Operation,
    keras.KerasTensor,
    keras.Metric,
    keras.random.SeedGenerator,
    Node,
    SymbolicArguments,
    Tracker,
)
"""What a model is made of, besides variables and containers."""

_COMPILED = ("_compile_loss", "_compile_metrics", "_loss_tracker", "loss", "optimizer")
_FROM_TRAINING = ("_compile_config", "_compiled_trainable_state", "_jax_state", "history")
_CHECKPOINT = (  # TensorFlow's bookkeeping, which it starts again where it finds none
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_self_unconditional_",
    "_self_update_uid",
)
_FUNCTIONS = ("train_function", "test_function", "predict_function")


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._layers)


def built_shapes(layer: keras.Layer) -> dict[str, Any]:
    """The shapes that `build` was given, by the name of its argument."""
    return dict(layer._build_shapes_dict or {})


def graph_inputs(layer: keras.Layer) -> Any:
    """The symbolic inputs of a Functional or Sequential model as it takes them, or else None."""
    return getattr(getattr(layer, "_functional", None) or layer, "_inputs_struct", None)


def unwrapped(thing: Any) -> Any:
    """The container inside one of the proxies that TensorFlow puts around a layer's attributes."""
    if type(thing).__name__ in ("_DictWrapper", "_TupleWrapper"):
        return thing.__wrapped__
    return thing._storage if type(thing).__name__ == "ListWrapper" else thing


def portable_attributes(thing: Any) -> dict[str, Any]:
    """The attributes that a copy takes: not what compiling or running has left behind."""
    attributes = dict(vars(thing))
    if buffers := attributes.get("_buffers"):  # a torch module's statistics change in place
        attributes["_buffers"] = deepcopy(buffers)
    if isinstance(thing, keras.Operation):
        attributes["_outbound_nodes"] = []  # they lead to other models, and nothing reads them
    if isinstance(thing, keras.Layer | keras.Metric | keras.Variable):
        attributes = {k: v for k, v in attributes.items() if not k.startswith(_CHECKPOINT)}
    if isinstance(thing, keras.Layer):
        attributes.update(_losses=[], _loss_ids=set(), _losses_override=[])
        if "_torch_params" in attributes.get("_modules", ()):  # torch refills it on demand
            attributes["_modules"] = dict(attributes["_modules"])
            del attributes["_modules"]["_torch_params"]
    if isinstance(thing, keras.Model):
        attributes.update(dict.fromkeys(_COMPILED + _FUNCTIONS), compiled=False)
        for name in ("optimizer", *_FROM_TRAINING):
            attributes.pop(name, None)
    return attributes


def renumber(copy: Any, ids: dict[int, int]) -> None:
    """Mend what Keras remembers by `id()`, given the id of each original's copy."""
    if isinstance(copy, Tracker):
        copy.stored_ids = {
            store: {ids.get(old, old) for old in stored}
            for store, stored in copy.stored_ids.items()
        }
    if isinstance(copy, keras.Function):
        keys = (key.partition("_") for key in copy._nodes)
        vars(copy)["_nodes"] = {f"{ids.get(int(old), old)}_{rest}" for old, _, rest in keys}


def copy_variable(variable: keras.Variable) -> keras.Variable:
    """A new variable with the same value, path, regulariser and so on."""
    value = keras.ops.convert_to_numpy(variable).copy()
    name = variable.name.partition(":")[0]  # those from a SavedModel end in ":0"; TF adds another
    copy = keras.Variable(value, dtype=variable._dtype, trainable=variable.trainable, name=name)
    attributes = portable_attributes(variable)
    del attributes["_value"], attributes["_layout"]
    vars(copy).update(attributes)
    return copy


def set_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Set the flag of this layer alone; the public setter passes it down."""
    layer._trainable = trainable


def pass_arguments_through(wrapper: keras.Layer, inner: keras.Layer) -> None:
    """Leave converting and checking the arguments of a call to `inner`."""
    # Keras' training steps say `training=True` only to a model whose `call` takes it.
    wrapper._call_has_training_arg = takes_training(inner)
    wrapper._convert_input_args = False
    wrapper._allow_non_tensor_positional_args = True


def takes_training(layer: keras.Layer) -> bool:
    return layer._call_has_training_arg


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return dict(model._compile_config.config)


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def schedule_of(optimizer: keras.Optimizer) -> Callable | None:
    rate = optimizer._learning_rate
    return rate if callable(rate) else None


def copy_decay_exclusions(
    source: keras.Optimizer,
    target: keras.Optimizer,
    twins: Sequence[tuple[keras.Variable, keras.Variable]],
) -> None:
    """Have `target` spare the twins of the variables that `source` spares from weight decay."""
    if (spared := getattr(source, "_exclude_from_weight_decay", None)) is not None:
        keys = {target._var_key(twin) for v, twin in twins if source._var_key(v) in spared}
        target._exclude_from_weight_decay = keys | (spared if source is target else set())
        target._exclude_from_weight_decay_pattern = source._exclude_from_weight_decay_pattern


def share_compilation(source: keras.Model, target: keras.Model) -> None:
    """Give `target` the very losses, metrics and optimizer of `source`."""
    vars(target).update({name: getattr(source, name) for name in _COMPILED}, compiled=True)


def loss_through(inner: keras.Model, outer: keras.Model, *arguments: Any) -> Any:
    """`inner.compute_loss`, with the losses that a stateless call has left on `outer`."""
    with attribute(inner, "_losses_override", list(outer._losses_override)):
        return inner._compute_loss(*arguments)


def watching_calls(layer: keras.Layer, watch: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send the layer's calls through `watch(call, *args, **kwargs)`."""
    name = "quantized_call" if layer.quantization_mode else "call"
    return attribute(layer, name, functools.partial(watch, getattr(layer, name)))


def without_remat(layer: keras.Layer) -> AbstractContextManager[None]:
    return attribute(layer, "_remat_mode", None)


@contextmanager
def attribute(thing: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while, unseen by Keras' tracking."""
    attributes = vars(thing)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
