"""Finds the samples that sit on a tie of ReLU, max or top-k, and moves them off it.

On a tie, rounding decides which way the gradient goes, so that two correct runs differ by far more
than rounding. Ties are found from the reference alone.
"""

from collections.abc import Callable

import numpy as np

from parity.core.arrays import widened
from parity.core.keys import Key
from parity.core.sides import Batch, Experiment, Observation
from parity.judge import constants
from parity.judge.floors import distance

Seen = Observation[np.ndarray | None]
Observe = Callable[[Batch, float, int], Seen]
"""The reference on a batch, with all floats nudged by a size, with the signs that a seed gives."""


class Ties:
    def __init__(self, experiment: Experiment, rng: np.random.Generator) -> None:
        self._inputs, self._eps, self._rng = experiment.inputs, experiment.eps, rng
        self._has_samples = experiment.has_samples
        self._moved = self._left = 0

    def untied(self, observe: Observe, batch: Batch) -> tuple[Batch, Seen]:
        base = observe(batch, 0.0, 0)
        # In 16 bits a nudge of 64 eps is no nudge. There, ties are many, and are part of the floor.
        if self._eps > constants.NARROW_EPS or not (self._has_samples or self._inputs.nudged):
            return batch, base
        size, reaches = 1, [*constants.TIE_REACHES, *constants.LAST_TIE_REACHES]
        if self._has_samples:
            size = next((len(each) for each in batch.values() if each.ndim), 0)
            reaches = [*constants.TIE_REACHES]
        moved = np.zeros(size, bool)
        for tries, reach in enumerate(reaches, 1):
            seed, nudge = int(self._rng.integers(2**31)), reach * self._eps
            up, down = (self._by_sample(observe(batch, s * nudge, seed), size) for s in (1, -1))
            tied = self._jumps(self._by_sample(base, size), up, down, batch, size)
            if not tied.any() or tries == len(reaches) or not (other := self._move(batch, tied)):
                break
            moved |= tied
            batch, base = other, observe(other, 0.0, 0)
        self._moved += int(moved.sum())
        self._left += int(tied.sum())
        return batch, base

    def notes(self) -> list[str]:
        if self._has_samples:
            how = "redrawn" if self._inputs.generated else "shifted or replaced"
            moved = f"Samples on a tie of ReLU, max or top-k, {how}: {self._moved}."
            left = (
                f"Samples still near a tie: {self._left}. A gradient may rightly jump there; a "
                "smaller batch has fewer."
            )
        else:
            moved = (
                "The reference jumped under a small nudge, as at a tie in ReLU, max or top-k. Both "
                f"sides got float inputs moved by about {constants.OFF_THE_TIE:.1%}."
            )
            left = "No inputs nearby are free of jumps, so one may set the floor or the gap."
        return [moved] * bool(self._moved) + [left] * bool(self._left)

    def _by_sample(self, seen: Seen, size: int) -> dict[Key, np.ndarray]:
        """The tensors that can jump, with a row for each sample."""
        found = {k: v for k, v in seen.trace.items() if k.role in ("input", "named")}
        return {
            key: value.reshape(size, -1)
            for key, value in {**seen.cotangents, **found}.items()
            if value is not None
            and value.size
            and (value.shape[:1] == (size,) or not self._has_samples)
        }

    def _jumps(
        self,
        base: dict[Key, np.ndarray],
        up: dict[Key, np.ndarray],
        down: dict[Key, np.ndarray],
        batch: Batch,
        size: int,
    ) -> np.ndarray:
        """A smooth value moves equally and oppositely under opposite nudges; a jump does not."""
        tied = np.zeros(size, bool)
        scale = max((distance(batch[name]).largest for name in self._inputs.nudged), default=0.0)
        for key in base.keys() & up.keys() & down.keys():
            if not base[key].shape == up[key].shape == down[key].shape:
                tied |= not self._has_samples
                continue
            middle = widened(base[key])
            with np.errstate(invalid="ignore"):
                plus, minus = widened(up[key]) - middle, widened(down[key]) - middle
                bend, opposed = np.abs(plus + minus), np.abs(plus - minus).max(axis=1)
                peak = np.abs(middle).max()
                noisy = not np.median(bend) <= constants.ALL_NOISE * np.abs(middle).mean()
                # A lone number that jumps looks like noise too, but is far too large for it.
                if not noisy or (not self._has_samples and peak > self._eps**0.5 * scale):
                    least = np.maximum(
                        constants.ONE_SIDED * opposed, constants.LEAST_JUMP * self._eps * peak
                    )
                    tied |= bend.max(axis=1) > least
        return tied

    def _move(self, batch: Batch, tied: np.ndarray) -> Batch | None:
        """Drawn samples are redrawn. The user's own are shifted a little or, if they are all ids,
        give way to copies of the other samples, which gives them weight 0 under any loss."""
        inputs, rng = self._inputs, self._rng
        if inputs.generated:
            other = inputs.draw(rng)
        elif inputs.nudged:
            other = {}
            for name in sorted(inputs.nudged):
                factors = 1 + constants.OFF_THE_TIE * rng.standard_normal(batch[name].shape)
                other[name] = np.asarray(batch[name] * factors, batch[name].dtype)
        elif not tied.all():
            rows = rng.choice(np.flatnonzero(~tied), len(tied))
            other = {
                name: each[rows] for name, each in batch.items() if each.shape[:1] == tied.shape
            }
        else:
            return None
        if not self._has_samples:
            return batch | other
        moved = dict(batch)
        for name, values in other.items():
            if values.shape[:1] == tied.shape:
                moved[name] = batch[name].copy()
                moved[name][tied] = values[tied]
        return moved
