"""A starting point from which faults show: the weights, and SGD's rate."""

from collections.abc import Iterable

import numpy as np

from parity.core.arrays import eps_of
from parity.core.keys import LOSS
from parity.core.sides import State, Trace
from parity.judge import constants
from parity.judge.floors import distance


def revealing(weights: State, rng: np.random.Generator) -> State:
    """Jitter the weights whose entries are all equal.

    A zero bias gets less where the layer's other weights make little of a unit input: one that
    drowned the signal would leave the layers before it with no gradient.
    """
    flat = [key for key, each in weights.items() if each.size and _all_equal(each)]
    norms: dict[str, float] = {}
    for key in weights.keys() - flat:
        norms[key.layer] = max(norms.get(key.layer, 0.0), distance(weights[key]).two)
    jittered = dict(weights)
    for key in flat:
        value = weights[key]
        gain = 1.0 if value.any() else min(1.0, norms.get(key.layer, np.inf) / value.size**0.5)
        noise = constants.JITTER * gain * rng.standard_normal(value.shape)
        jittered[key] = np.asarray(value + noise, value.dtype)
    return jittered


def _all_equal(array: np.ndarray) -> bool:
    """The first few entries spare it reading most weights."""
    return all(np.all(part == array.flat[0]) for part in (array.flat[:64], array))


def sgd_rate(weights: State, trace: Trace, steps: int) -> float:
    """A rate at which one step stands well clear of the weights' rounding, yet stays stable."""

    def norm(values: Iterable[np.ndarray | None]) -> float:
        return sum(distance(each).two ** 2 for each in values if each is not None) ** 0.5

    size, loss = norm(weights.values()), norm([trace.get(LOSS)])
    gradient = norm(trace.get(key.gradient) for key in weights)
    if not all(0 < each < np.inf for each in (gradient, loss, size)):
        return constants.FALLBACK_RATE
    rate = min(constants.STEP_SHARE * size / gradient, constants.LOSS_SHARE * loss / gradient**2)
    rate = float(2.0 ** np.floor(np.log2(rate)))
    if steps > 2:  # over more steps, a higher rate might diverge
        return rate
    # A trained model has weights whose gradients are thousands of times smaller than the others'.
    needed = [
        constants.K * eps_of(weight.dtype) * norm([weight]) / (constants.UPDATE_ERROR * slope)
        for key, weight in weights.items()
        if (slope := norm([trace.get(key.gradient)]))
    ]
    highest = max([rate, *(each for each in needed if each <= constants.MOST_RATE_RAISE * rate)])
    return float(2.0 ** np.ceil(np.log2(highest)))
