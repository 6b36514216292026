"""A starting point from which faults show: the weights, and SGD's rate."""

from collections.abc import Iterable

import numpy as np

from parity.judge.floors import K, distance
from parity.running.sides import Arrays
from parity.trace import Key, Trace, eps_of


def revealing(weights: Arrays, rng: np.random.Generator) -> Arrays:
    """Jitter the weights whose entries are all equal: a zero bias or a unit gain hides faults.

    The jitter is 0.1, or a tenth of what the layer's other weights make of a unit input if that is
    less: a bias that drowned the signal would leave the layers before it with no gradient.
    """
    flat = [name for name, each in weights.items() if each.size and np.all(each == each.flat[0])]
    norms: dict[str, float] = {}
    for name in weights.keys() - flat:
        layer = Key("update", name).layer
        norms[layer] = max(norms.get(layer, 0.0), distance(weights[name]).two)
    jittered = dict(weights)
    for name in flat:
        value = weights[name]
        gain = norms.get(Key("update", name).layer, np.inf) / value.size**0.5
        scale = 0.1 if value.any() else 0.1 * min(1.0, gain)
        jittered[name] = np.asarray(value + scale * rng.standard_normal(value.shape), value.dtype)
    return jittered


def sgd_rate(weights: Arrays, trace: Trace, steps: int) -> float:
    """A rate at which one step stands well clear of the weights' rounding, yet stays stable.

    It moves the weights by about 2%, but no further than would halve the loss if that were linear.
    """

    def square(values: Iterable[object]) -> float:
        return sum(distance(each).two ** 2 for each in values if isinstance(each, np.ndarray))

    size = square(weights.values())
    gradient = square(trace.get(Key("gradient", name)) for name in weights)
    loss = square(value for key, value in trace.items() if key.check == "loss") ** 0.5
    if not all(0 < each < np.inf for each in (gradient, loss, size)):
        return 0.125
    rate = min(0.02 * (size / gradient) ** 0.5, 0.5 * loss / gradient)
    rate = float(2.0 ** np.floor(np.log2(rate)))
    if steps > 2:  # over more steps, a higher rate might diverge
        return rate
    # A trained model has weights whose gradients are thousands of times smaller than the others'.
    # Go up to 8 times higher, if a 5% error in an update would be lost in its weight's rounding.
    needed = [
        K * eps_of(weight.dtype) * distance(weight).two / (0.05 * slope**0.5)
        for name, weight in weights.items()
        if (slope := square([trace.get(Key("gradient", name))]))
    ]
    highest = max([rate, *(each for each in needed if each <= 8 * rate)])
    return float(2.0 ** np.ceil(np.log2(highest)))
