"""Finds a shard in a whole tensor by its values, which random initialisation makes distinct."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.core.arrays import is_float
from parity.core.pieces import Index, positions, selection
from parity.subjects.script.matching.arrangements import Arrangement, mergings, reorderings

_SURE = 4
"""So many entries in a row are not equal by chance."""
_MOST_ANCHORS = 64


@dataclass(frozen=True)
class Cut:
    """Where some entries of a rank's tensor lie in one of the reference's."""

    index: Index | None = None
    source: Index | None = None
    """Which of the rank's entries, if not all. The rest is padding, or belongs elsewhere."""
    flat: bool = False
    """Both are positions in the flattened tensors."""
    transposed: bool = False
    ours: Arrangement | None = None
    """The rank's tensor has other axes, and is first arranged so."""
    theirs: Arrangement | None = None
    """The reference's has other axes, and the entries are all of it when it is arranged so."""

    @property
    def is_rearranged(self) -> bool:
        return bool(self.ours or self.theirs)

    def take(self, local: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """From the rank's tensor, or its gradient or slot. `shape` is the whole's."""
        local = local.reshape(-1) if self.flat else local.T if self.transposed else local
        local = (self.ours.of(local) if self.ours else local)[selection(self.source)]
        if self.theirs:
            return self.theirs.undone(local, shape)
        return local.reshape(shape if self.index is None else tuple(map(len, self.index)))

    def fits(self, local: np.ndarray, whole: np.ndarray) -> bool:
        theirs = (whole.reshape(-1) if self.flat else whole)[selection(self.index)]
        return np.array_equal(*comparable(self.take(local, whole.shape), theirs))


def comparable(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Floats as float32 or wider, after both are rounded to the narrower of their types."""
    if not (is_float(a) and is_float(b)):
        return a, b
    narrow = min(a.dtype, b.dtype, key=lambda each: each.itemsize)
    wide = narrow if narrow.itemsize > 2 else np.dtype(np.float32)
    return np.asarray(np.asarray(a, narrow), wide), np.asarray(np.asarray(b, narrow), wide)


def is_constant(array: np.ndarray) -> bool:
    return not array.size or bool((array == array.flat[0]).all())


def find(local: np.ndarray, whole: np.ndarray) -> Cut | None:
    coarse = min(local.itemsize, whole.itemsize) < 4
    local, whole = comparable(local, whole)
    if local.shape == whole.shape and np.array_equal(local, whole):
        return Cut()
    if not (local.ndim and whole.ndim and local.size and whole.size):
        return None
    for transposed in (False, True) if local.ndim == 2 else (False,):
        if cut := _as_a_block(local.T if transposed else local, whole, coarse):
            if cut.index == tuple(map(range, whole.shape)):
                cut = replace(cut, index=None)
            return replace(cut, transposed=transposed)
    return _as_a_run(local.reshape(-1), whole.reshape(-1)) or _rearranged(local, whole, coarse)


def _rearranged(local: np.ndarray, whole: np.ndarray, coarse: bool) -> Cut | None:
    """The one with more axes may be a part of the other, as queries are of a fused projection."""
    for way in reorderings(local.shape, whole.shape):
        if np.array_equal(way.of(local), whole):
            return Cut(ours=way)
    for way in mergings(local.shape, whole.shape):
        if index := _all_of(way.of(local), whole, coarse):
            return Cut(None if index == tuple(map(range, whole.shape)) else index, ours=way)
    for way in mergings(whole.shape, local.shape):
        if source := _all_of(way.of(whole), local, coarse):
            return Cut(source=source, theirs=way)
    return None


def _all_of(part: np.ndarray, around: np.ndarray, coarse: bool) -> Index | None:
    cut = _as_a_block(part, around, coarse)
    return cut.index if cut and not cut.source else None


def _as_a_block(local: np.ndarray, whole: np.ndarray, coarse: bool) -> Cut | None:
    """Either may be a stack of what the other is one of, as of experts."""
    if abs(local.ndim - whole.ndim) > 1 or (local.ndim != whole.ndim and local.ndim == 1):
        return None
    ours, theirs = (
        each.reshape((1,) * (max(local.ndim, whole.ndim) - each.ndim) + each.shape)
        for each in (local, whole)
    )
    apart = [axis for axis, size in enumerate(ours.shape) if size != theirs.shape[axis]]
    for source, index in _blocks(ours, theirs, apart, coarse):
        if np.array_equal(ours[selection(source)], theirs[selection(index)]):
            source = source[-local.ndim :]
            everything = source == tuple(map(range, local.shape))
            return Cut(index[-whole.ndim :], None if everything else source)
    return None


def _blocks(
    local: np.ndarray, whole: np.ndarray, apart: Sequence[int], coarse: bool
) -> Iterator[tuple[Index, Index]]:
    everything = tuple(map(range, local.shape))
    for axis in (apart or range(local.ndim)) if len(apart) < 2 else ():
        ours, theirs = (np.moveaxis(each, axis, 0) for each in (local, whole))
        pairs = _paired(ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1), coarse)
        if pairs:
            source, index = (
                (*everything[:axis], positions(each), *everything[axis + 1 :])
                for each in zip(*pairs, strict=True)
            )
            yield source, index
    for anchor in np.argwhere(whole == local.flat[0])[:_MOST_ANCHORS] if len(apart) > 1 else ():
        found = []
        for axis in range(local.ndim):
            ours = np.moveaxis(local, axis, -1)[(0,) * (local.ndim - 1)]
            theirs = np.moveaxis(whole, axis, -1)[tuple(np.delete(anchor, axis))]
            pairs = _paired(ours[:, None], theirs[:, None], coarse=False)
            found.append(positions([at for _, at in pairs] if len(ours) > 1 else [anchor[axis]]))
        if tuple(map(len, found)) == local.shape:
            yield everything, tuple(found)


def _paired(local: np.ndarray, whole: np.ndarray, coarse: bool) -> list[tuple[int, int]]:
    """Of equal rows. Where a row is there several times, the longest run decides."""

    def marks(rows: np.ndarray) -> list[Hashable]:
        if rows.shape[1] == 1:
            return list(rows[:, 0].tolist())
        return [(zlib.crc32(each.tobytes()), each[0].item()) for each in rows]

    ours, theirs, places = marks(local), marks(whole), defaultdict(list)
    for at, mark in enumerate(theirs):
        places[mark].append(at)

    def length(start: int, at: int) -> int:
        most = min(len(ours) - start, len(theirs) - at)
        return next((n for n in range(most) if ours[start + n] != theirs[at + n]), most)

    runs, start = [], 0
    while start < len(ours):
        options = places.get(ours[start], [])[:_MOST_ANCHORS]
        size, at = max(((length(start, at), -at) for at in options), default=(0, 0))
        if size:
            runs.append((start, -at, size))
        start += max(size, 1)
    every_row = sum(size for *_, size in runs) == len(ours)
    if not every_row or len({at for _, at, _ in runs}) < len(runs) or (coarse and len(runs) > 1):
        # A row of zeros may be padding, and a few entries may be equal by chance.
        runs = [
            (start, at, size)
            for start, at, size in runs
            if size * local.shape[1] >= _SURE and not is_constant(local[start : start + size])
        ]
    return [(start + n, at + n) for start, at, size in runs for n in range(size)]


def _as_a_run(local: np.ndarray, whole: np.ndarray) -> Cut | None:
    """One begins inside the other, and they are equal until either ends."""
    starts = [(0, int(at)) for at in np.flatnonzero(whole == local[0])[: _MOST_ANCHORS**2]]
    starts += [(int(at), 0) for at in np.flatnonzero(local == whole[0])[: _MOST_ANCHORS**2]]
    for ours, theirs in starts:
        size = min(len(local) - ours, len(whole) - theirs)
        a, b = local[ours : ours + size], whole[theirs : theirs + size]
        begins_alike = size >= _SURE and np.array_equal(a[:_SURE], b[:_SURE])
        if begins_alike and np.array_equal(a, b) and not is_constant(a):
            return flat_cut(ours, theirs, size)
    return None


def flat_cut(offset: int, start: int, size: int) -> Cut:
    return Cut((range(start, start + size),), (range(offset, offset + size),), flat=True)


def samples(array: np.ndarray, count: int = 32) -> np.ndarray:
    """Evenly spread entries, to tell quickly which tensors are worth a search."""
    flat = array.reshape(-1)
    return flat[np.linspace(0, flat.size - 1, min(count, flat.size)).astype(int)]
