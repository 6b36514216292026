"""PRIVATE NAMES: all that the backend-neutral engine knows of Keras' insides.

tests/engine/test_private_names.py fails when one of them moves.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from typing import Any

import keras
import numpy as np
from keras.src.backend import compute_output_spec as run_abstractly
from keras.src.backend.common import get_keras_mask as get_mask
from keras.src.backend.common import set_keras_mask as set_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.layers.rnn.conv_lstm import ConvLSTMCell
from keras.src.ops.node import Node
from keras.src.ops.symbolic_arguments import SymbolicArguments
from keras.src.saving import saving_lib
from keras.src.utils.tracking import Tracker

__all__ = ["ConvLSTMCell", "get_mask", "in_symbolic_scope", "run_abstractly", "set_mask"]

GRAPH = (keras.KerasTensor, Node, SymbolicArguments, Tracker)
STRUCTURE = (keras.Operation, keras.Metric, keras.random.SeedGenerator, *GRAPH)
"""What a model is made of, besides variables and containers."""

_COMPILED = ("_compile_loss", "_compile_metrics", "_loss_tracker", "loss", "optimizer")
_FROM_TRAINING = (
    *("_compile_config", "_compiled_trainable_state", "_eval_epoch_iterator"),
    *("_jax_state", "history"),
)
CHECKPOINT = (  # TensorFlow's bookkeeping, which it starts again where it finds none
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_self_unconditional_",
    "_self_update_uid",
)
_FUNCTIONS = ("train_function", "test_function", "predict_function")
_ON_DEMAND = ("generate_function", "ddp_model")  # keras-hub's, and torch's
LEFT_BY_RUNS = (*_COMPILED, *_FROM_TRAINING, *_FUNCTIONS, *_ON_DEMAND)

WRAPPER, OWN_CLASS, _REPLACED = "_split_by", "_unsplit_class", "_unsplit_attributes"
LEFT_BY_THE_ENGINE = (WRAPPER, _REPLACED, "_direct_assign", "_setattr_hook")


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


def set_for_the_mesh(layer: keras.Layer, name: str, value: Any) -> None:
    """Set an attribute that an unsplit copy of the layer must not have."""
    attributes = vars(layer)
    before = attributes.setdefault(_REPLACED, {})
    before[name] = value, before[name][1] if name in before else attributes.get(name, _REPLACED)
    attributes[name] = value


def is_set_for_the_mesh(layer: keras.Layer) -> bool:
    return _REPLACED in vars(layer)


def unsplit_attributes(thing: Any) -> dict[str, Any]:
    """Its attributes, without what `set_for_the_mesh` did."""
    attributes = dict(vars(thing))
    for name, (ours, before) in attributes.get(_REPLACED, {}).items():
        if attributes.get(name) is ours:
            attributes[name] = before
            if before is _REPLACED:
                del attributes[name]
    return attributes


def unsplit_class(thing: Any) -> type:
    return vars(type(thing)).get(OWN_CLASS, type(thing))


def portable_attributes(thing: Any) -> dict[str, Any]:
    """The attributes that a copy takes: not what compiling or running has left behind."""
    attributes = {k: v for k, v in unsplit_attributes(thing).items() if k not in LEFT_BY_THE_ENGINE}
    if buffers := attributes.get("_buffers"):  # a torch module's statistics change in place
        attributes["_buffers"] = deepcopy(buffers)
    if isinstance(thing, keras.Operation):
        attributes["_outbound_nodes"] = []  # they lead to other models, and nothing reads them
    if isinstance(thing, keras.Layer | keras.Metric | keras.Variable):
        attributes = {k: v for k, v in attributes.items() if not k.startswith(CHECKPOINT)}
    if isinstance(thing, keras.Layer):
        attributes.update(_losses=[], _loss_ids=set(), _losses_override=[])
        if "_torch_params" in attributes.get("_modules", ()):  # torch refills it on demand
            attributes["_modules"] = dict(attributes["_modules"])
            del attributes["_modules"]["_torch_params"]
    if isinstance(thing, keras.Model):
        attributes.update(dict.fromkeys(_COMPILED + _FUNCTIONS), compiled=False)
        attributes.update(dict.fromkeys(attributes.keys() & _ON_DEMAND))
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


def copy_variable(variable: keras.Variable, value: Any) -> keras.Variable:
    """A new variable with the same path, regulariser and so on. It may share a tensor's memory."""
    value = value if keras.ops.is_tensor(value) else np.array(value)
    name = variable.name.partition(":")[0]  # those from a SavedModel end in ":0"; TF adds another
    # TensorFlow's own flag is fixed when a variable is made, and a tape goes by that one.
    trainable = getattr(variable._value, "trainable", variable.trainable)
    copy = keras.Variable(value, dtype=variable._dtype, trainable=trainable, name=name)
    attributes = portable_attributes(variable)
    del attributes["_value"], attributes["_layout"]
    vars(copy).update(attributes)
    return copy


@contextmanager
def reading_through(
    variables: Sequence[keras.Variable], read: Callable[[int], Any]
) -> Iterator[None]:
    """For a while, the value of `variables[i]` is `read(i)`."""
    indices = {id(variable): index for index, variable in enumerate(variables)}
    value = property(lambda variable: read(indices[id(variable)]))
    before = [type(variable) for variable in variables]
    classes = {cls: type(cls.__name__, (cls,), {"value": value}) for cls in set(before)}
    try:
        for variable, cls in zip(variables, before, strict=True):
            variable.__class__ = classes[cls]
        yield
    finally:
        for variable, cls in zip(variables, before, strict=True):
            variable.__class__ = cls


def filter_reads(
    variable: keras.Variable,
    read: Callable[[Any], Any],
    assigning: Callable[[], AbstractContextManager[Any]],
) -> None:
    """Its value becomes `read(value)`. On torch an assignment reads too, so it has a scope."""
    cls: Any = type(variable)

    def assign(self: keras.Variable, value: Any) -> None:
        with assigning():
            cls._direct_assign(self, value)

    value = property(lambda self: read(cls.value.fget(self)))
    variable.__class__ = type(cls.__name__, (cls,), {"value": value, "_direct_assign": assign})


def ignoring_assignments(variable: keras.Variable) -> AbstractContextManager[None]:
    """They are still checked."""
    return attribute(variable, "_direct_assign", lambda value: None)


def archives_through_disk() -> AbstractContextManager[None]:
    """Keras would hold all of a .keras file's weights in memory, if the machine has that much."""
    return attribute(saving_lib, "is_memory_sufficient", lambda model: False)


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


def forget_functions(model: keras.Model) -> None:
    """Have its steps traced again."""
    vars(model).update(dict.fromkeys(vars(model).keys() & {*_FUNCTIONS, *_ON_DEMAND}))


def loss_through(inner: keras.Model, outer: keras.Model, *arguments: Any) -> Any:
    """`inner.compute_loss`, with the losses that a stateless call has left on `outer`."""
    with attribute(inner, "_losses_override", list(outer._losses_override)):
        return inner._compute_loss(*arguments)


def watching_calls(layer: keras.Layer, watch: Callable[..., Any]) -> AbstractContextManager[None]:
    """Send the layer's calls through `watch(call, *args, **kwargs)`."""
    name = "quantized_call" if layer.quantization_mode else "call"
    return attribute(layer, name, functools.partial(watch, getattr(layer, name)))


@contextmanager
def with_callback(
    callbacks: keras.callbacks.CallbackList, last: keras.callbacks.Callback
) -> Iterator[None]:
    """Add one for a while, and have the list wait for its callbacks after each batch."""
    with (
        attribute(callbacks, "callbacks", [*callbacks.callbacks, last]),
        attribute(callbacks, "_async_train", False),
        attribute(callbacks, "_async_test", False),
        attribute(callbacks, "_async_predict", False),
    ):
        yield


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
