"""Switches off Keras' dropout, and the other layers that draw random numbers in training."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from parity.frameworks.keras import private


def random_layers(model: keras.Model) -> list[keras.Layer]:
    """Those with a seed generator of their own, unless their rates are all 0."""
    seeded = [(each, _rates(each)) for each in private.all_layers(model) if private.own_seeds(each)]
    return [layer for layer, rates in seeded if any(rates.values()) or not rates]


def turn_off(layer: keras.Layer) -> list[float]:
    """Sets the layer's own rates to 0, and returns those that were not."""
    rates = {name: rate for name, rate in _rates(layer).items() if rate}
    vars(layer).update(dict.fromkeys(rates, 0.0))
    return [float(rate) for rate in rates.values()]


def silence_random_layers(model: keras.Model) -> None:
    """One that has no rate, such as `RandomFlip`, runs as in inference."""
    for layer in random_layers(model):
        if not turn_off(layer) and private.takes_training(layer):
            vars(layer)["call"] = functools.partial(_in_inference, layer.call)


def _rates(layer: keras.Layer) -> dict[str, float]:
    """By attribute. In a layer with no seed generator, `rate` may mean something else."""
    names = ["dropout", "_dropout", "recurrent_dropout"]
    if private.own_seeds(layer):
        names += ["rate", "stddev"]
    found = {name: vars(layer).get(name) for name in names}
    return {name: rate for name, rate in found.items() if isinstance(rate, int | float)}


def _in_inference(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **{**kwargs, "training": False})
