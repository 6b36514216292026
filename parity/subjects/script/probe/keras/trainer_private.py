"""Where Keras' trainer and optimizers are watched, under their private names."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, Protocol

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.initializers.random_initializers import RandomInitializer

from parity.frameworks.keras import dropout
from parity.frameworks.keras.private import all_layers

Function = Callable[..., Any]


class Watcher(Protocol):
    @property
    def redraws(self) -> bool: ...

    def train(self, model: Any, function: Function, *args: Any) -> Any: ...

    def loss(self, value: Any) -> None: ...

    def applying(self, optimizer: Any, variables: list[Any]) -> None: ...

    def clip(self, optimizer: Any, function: Function, gradients: list[Any]) -> list[Any]: ...


def patch(watcher: Watcher) -> None:
    def compile(plain: Function, model: Any, *args: Any, **kwargs: Any) -> None:
        plain(model, *args, **kwargs)
        model.jit_compile, model.run_eagerly, model.steps_per_execution = False, True, 1

    def make_train_function(plain: Function, model: Any, *args: Any, **kwargs: Any) -> None:
        before = model.train_function
        plain(model, *args, **kwargs)
        if model.train_function is not before:
            model.train_function = functools.partial(watcher.train, model, model.train_function)

    def build_first(plain: Function, model: Any, *args: Any, **kwargs: Any) -> None:
        """On TensorFlow the weights would otherwise be made in the middle of the first step."""
        plain(model, *args, **kwargs)
        if not model.built:
            model._symbolic_build(*args, **kwargs)

    def compute_loss(plain: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        loss = plain(model, *args, **kwargs)
        if not in_symbolic_scope():
            watcher.loss(loss)
        return loss

    def apply(plain: Function, optimizer: Any, gradients: Any, variables: Any) -> Any:
        watcher.applying(optimizer, list(variables))
        return plain(optimizer, gradients, variables)

    def clip(plain: Function, optimizer: Any, gradients: Any) -> Any:
        return watcher.clip(optimizer, functools.partial(plain, optimizer), list(gradients))

    def draw(plain: Function, *args: Any, **kwargs: Any) -> Any:
        """An initializer with a seed always gives the same, so its values are halved instead."""
        return plain(*args, **kwargs) / 2 if watcher.redraws else plain(*args, **kwargs)

    for kind in RandomInitializer.__subclasses__():
        _around(kind, "__call__", draw)
    _around(keras.Model, "compile", compile)
    _around(keras.Model, "make_train_function", make_train_function)
    _around(keras.Model, "_compute_loss", compute_loss)
    if keras.backend.backend() == "tensorflow":
        _around(keras.Model, "_maybe_symbolic_build", build_first)
    _around(keras.optimizers.Optimizer, "_backend_apply_gradients", apply)
    _around(keras.optimizers.Optimizer, "_clip_gradients", clip)


def is_symbolic() -> bool:
    return bool(in_symbolic_scope())


def is_one_product(layer: Any) -> bool:
    """Whether it is one of Keras' dense layers or convolutions."""
    homes = ("core.dense", "core.einsum_dense", "convolutional.")
    return type(layer).__module__.removeprefix("keras.src.layers.").startswith(homes)


def completes_a_step(optimizer: Any) -> bool:
    """Whether the gradients that it is being given are the last that it accumulates."""
    every = optimizer.gradient_accumulation_steps or 1
    return (int(keras.ops.convert_to_numpy(optimizer._iterations.value)) + 1) % every == 0


def turn_dropout_off(layers: list[Any]) -> dict[int, list[float]]:
    """Returns the rates that it switched off, by the number of the innermost of these layers."""
    found = {}
    for number, layer in sorted(enumerate(layers), key=lambda pair: len(all_layers(pair[1]))):
        if rates := [rate for each in all_layers(layer) for rate in dropout.turn_off(each)]:
            found[number] = rates
    return found


def idle_patterns(model: Any) -> tuple[list[str], bool]:
    """Those of `ModelParallel`'s layout map that match no variable, and whether that is all."""
    patterns = list(getattr(keras.distribution.distribution(), "_layout_map", ()))
    paths = [each.path for each in model.weights]
    paths += [f"{each.path}/output" for each in all_layers(model)]
    idle = [p for p in patterns if not any(p == path or re.fullmatch(p, path) for path in paths)]
    return idle, bool(idle) and idle == patterns


def why_unsupported(model: Any) -> str:
    if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        return "Keras' loss scaling can't be watched; judge it in float32 or bfloat16"
    resolver = getattr(getattr(model, "distribute_strategy", None), "cluster_resolver", None)
    several = resolver is not None and bool(resolver.cluster_spec().as_dict())
    if keras.backend.backend() == "jax":
        several = sys.modules["jax"].process_count() > 1
    return "Keras on jax or TensorFlow can be watched only in one process" * several


def _around(owner: type, name: str, wrapper: Function) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(plain, *args, **kwargs)

    setattr(owner, name, wrapped)
