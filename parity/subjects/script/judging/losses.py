"""The ranks' losses, over all micro-batches, as one number.

Each may be a term of a sum or of a mean, or a copy, and a side may divide its gradients by a count
afterwards. Which of those is right only the gradients can tell.
"""

from collections.abc import Sequence

import numpy as np

from parity.subjects.script.recording import Rank


class Losses:
    def __init__(self, ranks: Sequence[Rank], step: int) -> None:
        own = [[float(r.read(t).item()) * t.factor for t in r.tensors("loss", step)] for r in ranks]
        self.terms = [each for terms in own for each in terms]
        self._total, self._holders = sum(self.terms), sum(map(bool, own))
        self._copies = own.count(next(filter(None, own), []))

    def plain(self, expected: np.ndarray) -> np.ndarray:
        """Their sum, or its mean over the ranks."""
        return _nearest([self._total, self._total / self._holders], expected)

    def over_copies(self, expected: np.ndarray, passes: int) -> np.ndarray:
        """A mean over some of the ranks and micro-batches. The reference has so many `passes`."""
        counts = [n for n in range(1, len(self.terms) + 1) if len(self.terms) % n == 0]
        return _nearest([self._total * t / n for n in counts for t in (1, passes)], expected)

    def over_ranks(self, expected: np.ndarray, passes: int, ranks: int) -> np.ndarray:
        """The reference has the mean over its `ranks`, whose losses may be terms of a sum."""
        shares = (n for n in range(1, ranks + 1) if ranks % n == 0)
        readings = [float(self.over_copies(expected * n, passes)) / n for n in shares]
        return _nearest(readings, expected)

    def over_a_count(self, expected: np.ndarray, rows: int) -> np.ndarray:
        """Where one side has a sum over these rows or their tokens, and the other their mean.

        Where ranks hold copies of a loss, a factor of their number is a known fault, and no count.
        """
        readings = [self._total]
        if 0 < (ratio := self._total / (float(expected) or np.inf)) < np.inf:
            ours, theirs = round(ratio), round(len(self.terms) / ratio)
            if ours and (ours >= rows or self._copies**2 % ours):
                readings.append(self._total / ours)
            if theirs:
                readings.append(self._total / len(self.terms) * theirs)
        return _nearest(readings, expected)

    def may_be_weighted(self, expected: np.ndarray) -> bool:
        """Whether some weighted mean of them is the reference's loss."""
        return min(self.terms) < float(expected) < max(self.terms)


def _nearest(readings: Sequence[float], expected: np.ndarray) -> np.ndarray:
    return np.asarray(min(readings, key=lambda each: abs(each - float(expected))), expected.dtype)
