"""Moves a model's state between the mesh and ordinary Keras objects, which Keras can save."""

from collections.abc import Iterable
from typing import Any

import keras

from tensor_parallel_keras import keras_private
from tensor_parallel_keras.copying import copy_model
from tensor_parallel_keras.naming import named_layers


def pull(tp: Any, sources: Iterable[keras.Variable], targets: Iterable[keras.Variable]) -> None:
    """From the mesh, one variable at a time. Every process must call it."""
    for source, target in zip(sources, targets, strict=True):
        target.assign(tp.runtime.fetch(source.value))


def push(tp: Any, sources: Iterable[keras.Variable], targets: Iterable[keras.Variable]) -> None:
    """To the mesh, one variable at a time."""
    for source, target in zip(sources, targets, strict=True):
        value = keras.ops.convert_to_numpy(source)
        with tp.runtime.scope():
            target.assign(value)


def build_optimizer(tp: Any) -> None:
    if not tp.optimizer.built:
        with tp.runtime.scope():
            tp.optimizer.build(tp.trainable_variables)


def unsplit(tp: Any, original: keras.Model) -> keras.Model:
    """A copy of `original` in the wrapper's present state, compiled as the wrapper is."""
    model = copy_model(original)
    pull(tp, tp.variables, model.variables)
    layers = zip(named_layers(tp.sharded_model).values(), named_layers(model).values(), strict=True)
    for source, target in layers:
        keras_private.set_trainable(target, source.trainable)
    for source, target in zip(tp.variables, model.variables, strict=True):
        target.trainable = source.trainable
    if tp.compiled:
        with tp.runtime.scope():
            config = tp.optimizer and tp.optimizer.get_config()
        # Not the model's own `compile`, which may take other arguments.
        keras.Model.compile(model, **_compile_arguments(tp, config))
        if tp.optimizer and tp.optimizer.built:
            model.optimizer.build(_counterparts(tp, model))
            pull(tp, tp.optimizer.variables, model.optimizer.variables)
    return model


def carry_compilation(model: keras.Model, tp: Any) -> None:
    """Compile the wrapper as `model` is, with the optimizer's state."""
    arguments = _compile_arguments(model, model.optimizer and model.optimizer.get_config())
    for name in ("metrics", "weighted_metrics"):  # they have variables, which stay the model's
        arguments[name] = keras.tree.map_structure(_new_metric, arguments[name])
    tp.compile(**arguments)
    if model.optimizer and model.optimizer.built:
        variables = _counterparts(model, tp)
        with tp.runtime.scope():
            tp.optimizer.build(variables)
        push(tp, model.optimizer.variables, tp.optimizer.variables)


def _counterparts(source: keras.Model, target: keras.Model) -> list[keras.Variable]:
    """The variables of `target` that stand where those of `source`'s optimizer do."""
    twins = dict(zip(map(id, source.variables), target.variables, strict=True))
    return [twins[id(v)] for v in keras_private.optimized_variables(source.optimizer)]


def _compile_arguments(model: keras.Model, config: dict | None) -> dict[str, Any]:
    """What `model` was compiled with, but with a new optimizer made from `config`."""
    arguments = keras_private.compile_arguments(model)
    if optimizer := model.optimizer:
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        # Their classes are at hand, so they need not be registered with Keras.
        classes = type(inner), type(keras_private.schedule_of(inner))
        with keras.saving.custom_object_scope({cls.__name__: cls for cls in classes}):
            arguments["optimizer"] = type(optimizer).from_config(config)
        keras_private.copy_decay_exclusions(inner, arguments["optimizer"])
    return {**arguments, "auto_scale_loss": False}  # any scaling is in the optimizer by now


def _new_metric(metric: Any) -> Any:
    return (
        type(metric).from_config(metric.get_config())
        if isinstance(metric, keras.Metric)
        else metric
    )
