"""Finds the samples that sit on a tie of ReLU, max or top-k, and moves them off it.

On a tie, rounding decides which way the gradient goes, so that two correct runs differ by far more
than rounding. Ties are found from the reference alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parity.running.sides import Batch, Inputs, Observation
from parity.trace import widened

# In eps. Where samples keep landing on ties, only the nearer ties are looked for.
_NUDGES = (64, 64, 64, 32, 16, 16, 8, 8)

Observe = Callable[[Batch, float, int], Observation]
"""The reference on a batch, with all floats nudged by a size, with the signs that a seed gives."""


@dataclass(frozen=True)
class Untied:
    batch: Batch
    observation: Observation
    moved: int = 0
    """How many samples were redrawn or replaced."""
    left: int = 0
    """How many are still near a tie."""


def untie(
    observe: Observe, batch: Batch, inputs: Inputs, eps: float, rng: np.random.Generator
) -> Untied:
    base = observe(batch, 0.0, 0)
    # In 16 bits a nudge of 64 eps is no nudge. There, ties are many, and are part of the floor.
    if eps > 1e-4:
        return Untied(batch, base)
    size = next((len(each) for each in batch.values() if each.ndim), 0)
    moved = np.zeros(size, bool)
    for tries_left, nudge in zip(range(len(_NUDGES))[::-1], _NUDGES, strict=True):
        seed = int(rng.integers(2**31))
        sides = [_by_sample(observe(batch, sign * nudge * eps, seed), size) for sign in (1, -1)]
        tied = _jumps(_by_sample(base, size), sides[0], sides[1], size, eps)
        if not (tied.any() and tries_left) or (other := _move(batch, tied, inputs, rng)) is None:
            break
        moved |= tied
        batch, base = other, observe(other, 0.0, 0)
    return Untied(batch, base, int(moved.sum()), int(tied.sum()))


def _by_sample(observation: Observation, size: int) -> dict[str, np.ndarray]:
    inputs = {k.name: v for k, v in observation.trace.items() if k.name.startswith("input:")}
    return {
        name: value.reshape(size, -1)
        for name, value in {**observation.cotangents, **inputs}.items()
        if isinstance(value, np.ndarray) and value.size and value.shape[:1] == (size,)
    }


def _jumps(
    base: dict[str, np.ndarray],
    up: dict[str, np.ndarray],
    down: dict[str, np.ndarray],
    size: int,
    eps: float,
) -> np.ndarray:
    """A smooth gradient moves equally and oppositely under opposite nudges; a jump is one-sided."""
    tied = np.zeros(size, bool)
    with np.errstate(invalid="ignore"):
        for name in base.keys() & up.keys() & down.keys():
            middle = widened(base[name])
            plus, minus = widened(up[name]) - middle, widened(down[name]) - middle
            one_sided, opposed = np.abs(plus + minus).max(axis=1), np.abs(plus - minus).max(axis=1)
            peak = np.abs(middle).max()
            # Rounding noise is one-sided too: in a gradient that is all noise, it is everywhere.
            if np.median(np.abs(plus + minus)) <= 1e-2 * np.abs(middle).mean():
                tied |= (one_sided > 0.5 * opposed) & (one_sided > 64 * eps * peak)
    return tied


def _move(batch: Batch, tied: np.ndarray, inputs: Inputs, rng: np.random.Generator) -> Batch | None:
    """Drawn samples are redrawn. The user's own are shifted a little or, if they are all ids,
    give way to copies of the other samples, which gives them weight 0 under any loss."""
    if inputs.generated:
        other = inputs.draw(rng)
    elif inputs.nudged:
        other = {
            name: (batch[name] * (1 + 1e-3 * rng.standard_normal(batch[name].shape)))
            for name in sorted(inputs.nudged)
        }
    elif not tied.all():
        rows = rng.choice(np.flatnonzero(~tied), len(tied))
        other = {name: each[rows] for name, each in batch.items() if each.shape[:1] == tied.shape}
    else:
        return None
    moved = dict(batch)
    for name, values in other.items():
        if values.shape[:1] == tied.shape:
            moved[name] = batch[name].copy()
            moved[name][tied] = values[tied]
    return moved
