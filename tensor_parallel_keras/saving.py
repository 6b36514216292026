"""Moves training state between the mesh and ordinary Keras objects, which Keras can save."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from tensor_parallel_keras import keras_private, spill, watching_private
from tensor_parallel_keras.copying import copy_model
from tensor_parallel_keras.naming import named_layers
from tensor_parallel_keras.runtimes.base import Runtime


def pull(
    runtime: Runtime, sources: Iterable[keras.Variable], targets: Iterable[keras.Variable]
) -> None:
    """From the mesh, one variable at a time. Every process must call it."""
    for source, target in zip(sources, targets, strict=True):
        value = runtime.fetch(source.value)
        with runtime.host():
            target.assign(value)
        spill.release()


def push(
    runtime: Runtime, sources: Iterable[keras.Variable], targets: Iterable[keras.Variable]
) -> None:
    """To the mesh, one variable at a time."""
    for source, target in zip(sources, targets, strict=True):
        value = keras.ops.convert_to_numpy(source)
        with runtime.scope():
            target.assign(value)
        spill.release()


def on_host(runtime: Runtime, model: keras.Model) -> keras.Model:
    """An unsplit, uncompiled copy of a model that is on the mesh. Every process must call it."""
    with runtime.host():
        return copy_model(model, read=lambda variable: runtime.fetch(variable.value))


def unsplit(tp: Any) -> keras.Model:
    """An ordinary model in the wrapper's present state, compiled as the wrapper is."""
    model = on_host(tp.runtime, tp.sharded_model)
    if tp.compiled:
        with tp.runtime.host():
            # Not the model's own `compile`, which may take other arguments.
            keras.Model.compile(model, **_compile_arguments(tp, model))
            if has_state(tp):
                model.optimizer.build(_counterparts(tp, tp.optimizer, model))
        if has_state(tp):
            pull(tp.runtime, tp.optimizer.variables, model.optimizer.variables)
    return model


def sharing(tp: Any) -> keras.Model:
    """As `unsplit`, but with the wrapper's very variables and optimizer, so it takes no memory."""
    with tp.runtime.host():
        model = copy_model(tp.sharded_model, share_variables=True)
        if tp.compiled:
            arguments = {"optimizer": tp.optimizer, "auto_scale_loss": False}
            keras.Model.compile(model, **keras_private.compile_arguments(tp) | arguments)
    return model


def carry_compilation(model: keras.Model, tp: Any, with_state: bool, same_optimizer: bool) -> None:
    """Compile the wrapper as `model` is. With `same_optimizer`, it keeps the one that it has."""
    arguments = _compile_arguments(model, tp)
    if same_optimizer:
        arguments["optimizer"] = tp.optimizer
    for name in ("metrics", "weighted_metrics"):  # their variables stay the model's
        arguments[name] = keras.tree.map_structure(_new_metric, arguments[name])
    # Keras remembers what "auto" came to, perhaps on another backend.
    tp._standard("compile", **{**arguments, "jit_compile": arguments["jit_compile"] and "auto"})
    if with_state and has_state(model) and not same_optimizer:
        carry_state(model, model.optimizer, tp, tp.optimizer)


def carry_state(model: keras.Model, old: keras.Optimizer, tp: Any, new: keras.Optimizer) -> None:
    """From a built optimizer of `model` to a new one of its wrapper."""
    with tp.runtime.scope():
        new.build(_counterparts(model, old, tp))
    push(tp.runtime, old.variables, new.variables)


def held_optimizers(model: keras.Model) -> list[keras.Optimizer]:
    """Those in its layers' attributes, as a GAN has, besides the one that `compile` was given."""
    layers = named_layers(model).values()
    return list({id(x): x for each in layers for _, x in optimizer_attributes(each)}.values())


def optimizer_attributes(layer: keras.Layer) -> Iterator[tuple[str, keras.Optimizer]]:
    """Each with the name of its attribute, which may be a list or a dict of them."""
    for name, value in watching_private.settings(layer).items():
        value = keras_private.unwrapped(value)
        value = list(value.values()) if isinstance(value, dict) else value
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, keras.Optimizer) and each is not vars(layer).get("optimizer"):
                yield name, each


def has_state(model: keras.Model) -> bool:
    return model.compiled and model.optimizer is not None and model.optimizer.built


def optimizers_in(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """An optimizer and those that it wraps."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer, *optimizers_in(optimizer.inner_optimizer)]
    return [optimizer, *getattr(optimizer, "optimizers", ())]


def _counterparts(
    source: keras.Model, optimizer: keras.Optimizer, target: keras.Model
) -> list[keras.Variable]:
    """The variables of `target` that stand where those of `source`'s optimizer do."""
    twins = dict(zip(map(id, source.variables), target.variables, strict=True))
    return [twins[id(v)] for v in keras_private.optimized_variables(optimizer)]


def _compile_arguments(source: keras.Model, target: keras.Model) -> dict[str, Any]:
    """What `source` was compiled with, but with a new optimizer for `target`."""
    arguments = keras_private.compile_arguments(source)
    if source.optimizer is not None:
        twins = list(zip(source.variables, target.variables, strict=True))
        arguments["optimizer"] = twin_optimizer(source.optimizer, twins)
    return {**arguments, "auto_scale_loss": False}  # any scaling is in the optimizer by now


def twin_optimizer(
    optimizer: keras.Optimizer, twins: Sequence[tuple[keras.Variable, keras.Variable]]
) -> keras.Optimizer:
    """A new one with the same options, for the twins of the variables."""
    twin = _new_optimizer(optimizer)
    # Not strict: a MultiOptimizer may find more as it builds.
    for old, new in zip(optimizers_in(optimizer), optimizers_in(twin), strict=False):
        keras_private.copy_decay_exclusions(old, new, twins)
    return twin


def _new_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Its parts are handed over as objects, so that their classes need not be registered."""
    config = optimizer.get_config()
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        config["inner_optimizer"] = _new_optimizer(optimizer.inner_optimizer)
        return type(optimizer)(**config)
    if schedule := keras_private.schedule_of(optimizer):
        config["learning_rate"] = schedule
    return type(optimizer).from_config(config)


def _new_metric(metric: Any) -> Any:
    if isinstance(metric, keras.Metric):
        return type(metric).from_config(metric.get_config())
    return metric
