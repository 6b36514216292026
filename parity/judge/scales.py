"""Each entry's own scale, so that a mask of −1e9 or a large row hides nothing beside it.

An entry's scale is its size, but at least that of the tensor's typical entry: one that is small by
cancellation rounds as its neighbours do. Only where a whole row or column is small does the largest
entry of that take the typical one's place. Scales come from the reference's values alone.
"""

from dataclasses import dataclass, replace
from types import EllipsisType

import numpy as np

from parity.core.arrays import widened
from parity.judge import constants
from parity.judge.floors import CHUNK, Floor, distance

Rows = slice | EllipsisType


@dataclass(frozen=True)
class Scales:
    typical: float = 0.0
    """The median size of the entries that are neither zero nor masks."""
    masks_above: float = np.inf
    uneven: bool = False
    small_slices: tuple[np.ndarray, ...] = ()
    """Each broadcasts to the tensor, and has a small slice's largest entry, or else `typical`."""

    @classmethod
    def of(cls, reference: np.ndarray, by_entry: bool = True) -> "Scales":
        """Without `by_entry`, only the typical entry is found."""
        sample = _sizes(reference.reshape(-1)[:: reference.size // constants.SAMPLED_ENTRIES | 1])
        sample, masks_above = sample[sample > 0], np.inf
        if not sample.size:
            return cls(distance(reference).largest)
        for _ in range(constants.MASK_LEVELS):
            edge = sample.max() / constants.MASK_SPREAD
            rest = sample[sample <= edge]
            if not rest.size or rest.max() > sample.max() / constants.UNEVEN:
                break
            sample, masks_above = rest, edge
        typical = float(np.median(sample))
        if not by_entry:
            return cls(typical)
        axes = range(reference.ndim)
        # Rows along the last axis, and everything that has one index on some axis.
        slices = {(reference.ndim - 1,), *(tuple(a for a in axes if a != axis) for axis in axes)}
        found: dict[tuple[int, ...], list[np.ndarray]] = {
            along: [] for along in slices if reference.ndim > 1
        }
        uneven = False
        for rows in _blocks(reference):
            sizes = _sizes(reference[rows])
            uneven |= bool((largest := sizes.max()) > constants.UNEVEN * typical)
            if largest > masks_above:
                sizes[sizes > masks_above] = 0
            for along, parts in found.items():
                part = sizes.max(along, keepdims=True)
                parts.append(np.maximum(parts.pop(), part) if parts and 0 in along else part)
        small = []
        for peaks in map(np.concatenate, found.values()):
            is_small = (peaks > 0) & (peaks < typical / constants.SMALL_SLICE)
            if reference.size >= constants.SHORTEST_SLICE * peaks.size and is_small.any():
                small.append(np.where(is_small, peaks, typical))
        return cls(typical, float(masks_above), uneven, tuple(small))

    @property
    def least(self) -> float:
        return min([self.typical, *(float(each.min()) for each in self.small_slices)])

    def each(self, reference: np.ndarray) -> np.ndarray:
        """The scale of every entry."""
        return np.maximum(_sizes(reference), self._background(reference, ..., self.small_slices))

    def distance(self, reference: np.ndarray, other: np.ndarray) -> Floor:
        """In all four norms."""
        if not (self.uneven or self.small_slices):
            return distance(other, reference)
        norms = {"by_entry": ()} if self.uneven else {}
        norms |= {"by_slice": self.small_slices} if self.small_slices else {}  # type: ignore[dict-item]
        shares = dict.fromkeys(norms, 0.0)
        with np.errstate(all="ignore"):
            for rows in _blocks(reference):
                ours = _computable(reference[rows])
                errors, sizes = _sizes(_computable(other[rows]) - ours), _sizes(ours)
                for norm, slices in norms.items():
                    scales = np.maximum(sizes, self._background(reference, rows, slices))
                    shares[norm] = max(shares[norm], float((errors / scales).max(initial=0.0)))
        return replace(distance(other, reference), **shares)  # type: ignore[arg-type]

    def _background(
        self, reference: np.ndarray, rows: Rows, slices: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        """The least scale in these rows. It is never subnormal, since those may be flushed."""
        found = np.asarray(self.typical, np.float32 if reference.dtype == np.float32 else float)
        for peaks in slices:
            found = np.minimum(found, peaks[rows] if len(peaks) > 1 else peaks)
        return np.maximum(found, _smallest(reference))

    def at_least(self, share: float) -> Floor:
        """That share, in the relative norms that apply to this tensor."""
        return Floor(by_entry=share * self.uneven, by_slice=share * bool(self.small_slices))


def _blocks(array: np.ndarray) -> list[Rows]:
    """Along the first axis, and small enough to stay in the cache."""
    if array.size <= CHUNK:
        return [...]
    step = max(1, len(array) * CHUNK // array.size)
    return [slice(start, start + step) for start in range(0, len(array), step)]


def _computable(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == np.float32 else widened(array)


def _sizes(array: np.ndarray) -> np.ndarray:
    """0 where it is not finite."""
    sizes = np.asarray(np.abs(_computable(array)))
    if not np.isfinite(sizes.max(initial=0.0)):
        sizes[~np.isfinite(sizes)] = 0
    return sizes


def _smallest(array: np.ndarray) -> float:
    info = np.finfo(np.float16 if array.dtype == np.float16 else np.float32)
    return float(info.smallest_normal) / (1.0 if array.dtype == np.float16 else float(info.eps))
