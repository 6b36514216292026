"""Gradients that the ranks reduce only inside the optimizer's step.

They still differ between replicas when the optimizer is called. What tells that from a missing
reduction is that the replicas of the weight all move alike.
"""

from dataclasses import replace

import numpy as np

from parity.core.arrays import eps_of, identical, widened
from parity.core.pieces import Joined
from parity.judge.constants import UNSTEADY
from parity.judge.floors import distance
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.wholes import Whole


def gradient_of(placement: Placement, whole: Whole, step: int) -> Joined:
    """As the optimizer gets it, or as it leaves it if it has reduced it in place."""
    found = placement.joined(whole, "gradient", step)
    if len(found.copies) < 2 or found.problem:
        return found
    left = placement.joined(whole, "reduced", step)
    if left.first is None or len(left.copies) > 1:
        return found
    gap = distance(_nearest_reduction(found, left.first), left.first).two
    terms = sum(distance(each).two for each in found.copies)
    return left if gap <= UNSTEADY * eps_of(left.first.dtype) * terms else found


def reduced_unseen(
    placement: Placement, whole: Whole, step: int, found: Joined, expected: np.ndarray | None
) -> Joined | None:
    """The replicas' sum or mean, if the optimizer must have made one in memory of its own."""
    if len(found.copies) < 2 or found.problem or expected is None:
        return None
    before, after = (placement.joined(whole, "value", step + each) for each in (0, 1))
    if before.first is None or after.first is None or len(after.copies) > 1:
        return None
    if identical(before.first, after.first) or found.copies[0].shape != expected.shape:
        return None
    places = tuple(replace(each, copy=0, differs_from=None) for each in found.places)
    return Joined((_nearest_reduction(found, expected),), places, summed=True)


def _nearest_reduction(found: Joined, target: np.ndarray) -> np.ndarray:
    total, count = np.sum([*map(widened, found.copies)], axis=0), len(found.copies)
    options = (total / each for each in range(1, count + 1) if count % each == 0)
    return np.asarray(min(options, key=lambda each: distance(each, target).two), target.dtype)
