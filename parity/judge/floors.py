"""A floor, which is how far rounding alone moves a tensor, and the norms that it is given in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.core import spill
from parity.core.arrays import is_float, widened

CHUNK = 1 << 16  # copies of this many entries stay in the cache
_ON_ONE_THREAD = 1 << 13  # OpenBLAS wakes its threads for a longer product, which costs far more


@dataclass(frozen=True)
class Floor:
    two: float = 0.0
    """In the 2-norm."""
    largest: float = 0.0
    """In the max norm."""
    zero: bool = False
    """The tensor's true value is zero, so no relative error means anything."""
    by_entry: float = 0.0
    """As a share of each entry's scale, where some entries dwarf the rest; else 0."""
    by_slice: float = 0.0
    """The same with small rows and columns at their own scale, where there are any; else 0."""

    def __or__(self, other: "Floor") -> "Floor":
        return Floor(*map(max, vars(self).values(), vars(other).values()))

    def __mul__(self, factor: float) -> "Floor":
        """The shares are dropped, since they hold for one tensor only."""
        return Floor(self.two * factor, self.largest * factor, self.zero)


def chunks(*arrays: np.ndarray) -> Iterator[tuple[int, list[np.ndarray]]]:
    """The arrays flat and a piece at a time, with its offset, in a type that holds them all."""
    floats = all(is_float(each) and each.itemsize <= 4 for each in arrays)
    flat = [each.reshape(-1) for each in arrays]
    for start in range(0, flat[0].size, CHUNK):
        parts = [each[start : start + CHUNK] for each in flat]
        yield start, [np.asarray(each, np.float32) if floats else widened(each) for each in parts]
    spill.release()


def distance(a: np.ndarray, b: np.ndarray | None = None) -> Floor:
    """The two norms of a − b, or of a, over the entries where that is finite."""

    def sizes(parts: list[np.ndarray]) -> np.ndarray:
        return np.abs(parts[0] if b is None else parts[0] - parts[1])

    two = largest = 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        for _, parts in chunks(a) if b is None else chunks(a, b):
            part = sizes(parts)
            peak = scale = float(part.max())
            if 1e-12 < peak < 1e12:
                scale = 1.0
            elif peak:  # the squares would overflow or vanish, or are not finite
                part = sizes([widened(each) for each in parts])
                part = part[np.isfinite(part)]
                peak = scale = float(part.max(initial=0.0))
                part /= scale or 1.0
            two = math.hypot(two, scale * math.sqrt(_sum_of_squares(part)))
            largest = max(largest, peak)
    return Floor(two, largest)


def _sum_of_squares(entries: np.ndarray) -> float:
    parts = (entries[at : at + _ON_ONE_THREAD] for at in range(0, entries.size, _ON_ONE_THREAD))
    return sum(float(each @ each) for each in parts)
