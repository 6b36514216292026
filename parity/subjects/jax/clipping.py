"""Tells from an optimizer's behaviour whether it clips, since optax keeps no record of that."""

import math
from collections import defaultdict

import numpy as np

from parity.core.arrays import is_float
from parity.core.sides import Reference, State, Trace
from parity.judge.constants import NEAR_SIZE
from parity.judge.floors import distance


def in_proportion(reference: Reference, start: State, gradients: Trace, scale: float) -> bool:
    """Whether the first step, or a kind of slot, follows the size of the scaled gradients.

    Behind clipping that bites, none does.
    """

    def after(factor: float) -> State:
        reference.load(start)
        given = {k: v for k, v in gradients.items() if k.role == "weight" and v is not None}
        reference.apply({k: np.asarray(v * factor, v.dtype) for k, v in given.items()})
        state = reference.state()
        reference.unload()
        return state

    def effects(state: State) -> dict[str, float]:
        sizes: dict[str, float] = defaultdict(float)
        for key, each in state.items():
            if key.weight and is_float(each):
                sizes[key.part] = math.hypot(sizes[key.part], distance(each, idle[key]).two)
        return sizes

    with np.errstate(over="ignore", invalid="ignore"):
        idle = after(0.0)
        half, full = effects(after(scale / 2)), effects(after(scale))
    ratios = [full[part] / size for part, size in half.items() if size]
    return any(abs(each / power - 1) < NEAR_SIZE for each in ratios for power in (2, 4))
