"""Moves floats by about as much as rounding does."""

from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

import numpy as np

from parity.core import spill
from parity.core.arrays import widened

Name = TypeVar("Name", bound=Hashable)


def nudged(
    arrays: Mapping[Name, np.ndarray],
    names: Collection[Name],
    size: float,
    seed: int,
    graded: bool = False,
    in_float64: bool = False,
) -> dict[Name, np.ndarray]:
    """The arrays, with each entry of the named ones multiplied by 1 ± size.

    The same seed with the size negated gives the opposite nudge. A graded nudge takes any size up
    to twice that, so that the nudges of a few equal terms can't cancel.
    """
    rng = np.random.default_rng(seed)

    def moved(array: np.ndarray) -> np.ndarray:
        array = widened(array) if in_float64 else array
        draws = np.frombuffer(rng.bytes(array.size if graded else array.size // 8 + 1), np.uint8)
        draws = draws if graded else np.unpackbits(draws)[: array.size]
        factors = draws.astype(array.dtype if array.itemsize > 2 else np.float32)
        factors *= size * (4 / 255 if graded else 2)
        factors += 1 - size * (2 if graded else 1)
        factors *= array.reshape(-1)
        return np.asarray(factors, array.dtype).reshape(array.shape)

    return spill.stored((n, moved(each) if n in names else each) for n, each in arrays.items())
