"""Has Keras' own code write and read a split model's files, one whole variable at a time."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras

from tensor_parallel_keras import keras_private, saving, spill
from tensor_parallel_keras.naming import named_layers
from tensor_parallel_keras.runtimes.base import Runtime

_DONE = -1


@spill.off_the_heap()
def write(tp: Any, save: Callable[[keras.Model], Any]) -> None:
    """Every process must call it. The one with rank 0 saves, and asks the others for each value."""
    runtime, model = tp.runtime, saving.sharing(tp)
    variables = _variables(model)
    values = [variable.value for variable in variables]

    def fetch(index: int) -> Any:
        array = runtime.fetch(values[runtime.agree(index)])
        return keras.ops.convert_to_tensor(array, variables[index].dtype)

    if 0 not in runtime.ranks:
        while (index := runtime.agree(_DONE)) != _DONE:
            runtime.fetch(values[index])
        return
    try:
        with (
            runtime.host(),
            keras_private.reading_through(variables, fetch),
            keras_private.archives_through_disk(),
        ):
            save(model)
    finally:
        runtime.agree(_DONE)


def read(tp: Any, load: Callable[[keras.Model], Any]) -> None:
    """The file is first read without effect, so that one which does not fit changes no weight."""
    with tp.runtime.scope():
        model = saving.sharing(tp)
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            for variable in _variables(model):
                stack.enter_context(keras_private.ignoring_assignments(variable))
            load(model)
        load(model)
    ours = named_layers(tp.sharded_model)
    for name, layer in named_layers(model).items():
        _take_derived(tp.runtime, layer, ours[name])


def _take_derived(runtime: Runtime, loaded: keras.Layer, ours: keras.Layer) -> None:
    """The tensors that a layer computes from its variables as it loads, as `Normalization` does."""
    for name, value in vars(loaded).items():
        new = value is not vars(ours).get(name) and not isinstance(value, keras.Variable)
        if new and keras.ops.is_tensor(value):
            array = runtime.fetch(value)
            with runtime.host():
                vars(ours)[name] = keras.ops.convert_to_tensor(array, array.dtype.name)


def _variables(model: keras.Model) -> list[keras.Variable]:
    optimizers = [getattr(model, "optimizer", None), *saving.held_optimizers(model)]
    slots = [slot for each in optimizers for slot in getattr(each, "variables", ())]
    return list({id(v): v for v in (*model.variables, *model.metrics_variables, *slots)}.values())
