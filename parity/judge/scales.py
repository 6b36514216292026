"""Each entry's own scale, so that a mask of −1e9 or a large row hides nothing beside it.

An entry's scale is its size, but at least that of the tensor's typical entry: one that is small by
cancellation rounds as its neighbours do. Only where a whole row or column is small does the largest
entry of that take the typical one's place. Scales come from the reference's values alone.
"""

from dataclasses import dataclass, replace

import numpy as np

from parity.core.arrays import widened
from parity.judge import constants
from parity.judge.floors import Floor, distance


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
        sizes = _sizes(reference)
        uneven = bool(sizes.max() > constants.UNEVEN * typical)
        sizes[sizes > masks_above] = 0
        axes = range(sizes.ndim)
        # Rows along the last axis, and everything that has one index on some axis.
        slices = {(sizes.ndim - 1,), *(tuple(a for a in axes if a != axis) for axis in axes)}
        small = []
        for along in slices if sizes.ndim > 1 else ():
            peaks = sizes.max(along, keepdims=True)
            is_small = (peaks > 0) & (peaks < typical / constants.SMALL_SLICE)
            if sizes.size >= constants.SHORTEST_SLICE * peaks.size and is_small.any():
                small.append(np.where(is_small, peaks, typical))
        return cls(typical, float(masks_above), uneven, tuple(small))

    @property
    def least(self) -> float:
        return min([self.typical, *(float(each.min()) for each in self.small_slices)])

    def each(self, reference: np.ndarray, by_slice: bool = True) -> np.ndarray:
        """The scale of every entry. It is never subnormal, since those may be flushed to zero."""
        background = np.asarray(self.typical, _computable(reference).real.dtype)
        for peaks in self.small_slices if by_slice else ():
            background = np.minimum(background, peaks)
        return np.maximum(_sizes(reference), np.maximum(background, _smallest(reference)))

    def distance(self, reference: np.ndarray, other: np.ndarray) -> Floor:
        """In all four norms."""
        plain = distance(other, reference)
        if not (plain.largest and (self.uneven or self.small_slices)):
            return plain
        with np.errstate(all="ignore"):
            errors = _sizes(_computable(other) - _computable(reference))

            def share(by_slice: bool) -> float:
                return float((errors / self.each(reference, by_slice)).max())

            by_entry = share(by_slice=False) if self.uneven else 0.0
            return replace(
                plain, by_entry=by_entry, by_slice=share(True) if self.small_slices else 0.0
            )

    def at_least(self, share: float) -> Floor:
        """That share, in the relative norms that apply to this tensor."""
        return Floor(by_entry=share * self.uneven, by_slice=share * bool(self.small_slices))


def _computable(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == np.float32 else widened(array)


def _sizes(array: np.ndarray) -> np.ndarray:
    """0 where it is not finite."""
    sizes = np.array(np.abs(_computable(array)))
    sizes[~np.isfinite(sizes)] = 0
    return sizes


def _smallest(array: np.ndarray) -> float:
    info = np.finfo(np.float16 if array.dtype == np.float16 else np.float32)
    return float(info.smallest_normal) / (1.0 if array.dtype == np.float16 else float(info.eps))
