"""What each rank holds of a tensor, and the one function that puts that together."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from parity.core import spill
from parity.core.arrays import identical, is_float, widened
from parity.core.indices import Index
from parity.core.indices import positions as positions
from parity.core.keys import Key

Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class Piece:
    """One rank's array. Pieces with the same index and term are replicas of each other."""

    rank: int
    array: np.ndarray | None
    """None where the rank should have a value and has none."""
    index: Index | None = None
    """None if it is the whole tensor, or if `along` says where it lies."""
    along: int | None = None
    """The ranks' arrays lie end to end along this axis, in the order of the pieces."""
    term: Hashable = ()
    """Pieces with different terms are parts of a sum."""
    factor: float = 1.0
    """What it is multiplied by in that sum."""


@dataclass(frozen=True)
class Place:
    """Where a piece went."""

    rank: int
    index: Index | None
    copy: int
    differs_from: int | None = None
    """The rank of the first replica, unless this one is the same to the bit."""


@dataclass(frozen=True)
class Joined:
    copies: tuple[np.ndarray, ...] = ()
    """The whole tensor: once if the replicas agree, else once for each. Empty if it is None."""
    places: tuple[Place, ...] = ()
    replicated: bool = False
    summed: bool = False
    problem: str = ""
    """What it does wrong, if the pieces make no tensor. `copies` then has them as they are."""

    @property
    def first(self) -> np.ndarray | None:
        return self.copies[0] if self.copies and not self.problem else None

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Joined":
        return replace(self, copies=tuple(map(change, self.copies)))


Value = np.ndarray | list[Piece] | Joined | None
"""A candidate's tensor. An array is whole, and None is a gradient that autodiff did not give."""


def join(value: Value) -> Joined:
    if isinstance(value, Joined):
        return value
    pieces = value if isinstance(value, list) else [Piece(0, value)]
    arrays = tuple(each.array for each in pieces if each.array is not None)
    if not arrays:
        return Joined()
    if lacking := [str(each.rank) for each in pieces if each.array is None]:
        whole = all(each.index is None and each.along is None for each in pieces)
        problem = f"is missing or None on rank {', '.join(lacking)}"
        return Joined(arrays, replicated=whole, problem=problem)
    along = next((each.along for each in pieces if each.along is not None), None)
    try:
        return _join(pieces if along is None else _end_to_end(pieces, arrays, along))
    except _Misfit:
        shards = ", ".join(f"{each.dtype}{list(each.shape)}" for each in arrays)
        where = "" if along is None else f" along axis {along}"
        return Joined(arrays, problem=f"has shards that don't fit together{where}: {shards}")


def selection(index: Index | None) -> Any:
    """For NumPy: `whole[selection(index)]` is the piece's array."""
    if not index:
        return ...
    if all(isinstance(each, range) for each in index):
        return tuple(slice(each[0], each[-1] + 1) if each else slice(0) for each in index)
    return np.ix_(*(np.asarray(each, np.int64) for each in index))


def flat_pieces(rank: int, run: np.ndarray, start: int, shape: tuple[int, ...]) -> list[Piece]:
    """A run of the flattened tensor that begins at `start`, as the few boxes that it fills."""
    if not shape:
        return [Piece(rank, run.reshape(()))] if run.size else []
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    found = []
    while run.size:
        corner = [int(each) for each in np.unravel_index(start, shape)]
        axis = next(a for a, step in enumerate(strides) if not start % step and step <= run.size)
        length = min(run.size // strides[axis], shape[axis] - corner[axis])
        box = (*[1] * axis, length, *shape[axis + 1 :])
        index = tuple(range(at, at + size) for at, size in zip(corner, box, strict=True))
        size = math.prod(box)
        found.append(Piece(rank, run[:size].reshape(box), index))
        run, start = run[size:], start + size
    return found


def stored_pieces(pairs: Iterable[tuple[Key, list[Piece]]]) -> dict[Key, list[Piece]]:
    """As `spill.stored`. Replicas that agree share one array."""
    found: dict[Key, list[tuple[Piece, int]]] = {}

    def arrays() -> Iterable[tuple[tuple[Key, int], np.ndarray | None]]:
        for key, pieces in pairs:
            found[key], first = [], pieces[0].array if pieces else None
            for number, piece in enumerate(pieces):
                array = piece.array
                repeats = (
                    number and first is not None and array is not None and identical(first, array)
                )
                found[key].append((replace(piece, array=None), 0 if repeats else number))
                if not repeats:
                    yield (key, number), array

    kept = spill.stored(arrays())
    return {k: [replace(p, array=kept[k, number]) for p, number in v] for k, v in found.items()}


def stored_joins(pairs: Iterable[tuple[Name, Joined]]) -> dict[Name, Joined]:
    """As `spill.stored`."""
    found: dict[Name, tuple[Joined, int]] = {}

    def arrays() -> Iterable[tuple[tuple[Name, int], np.ndarray]]:
        for key, joined in pairs:
            found[key] = replace(joined, copies=()), len(joined.copies)
            yield from (((key, number), each) for number, each in enumerate(joined.copies))

    kept = spill.stored(arrays())
    return {
        key: replace(joined, copies=tuple(kept[key, number] for number in range(count)))
        for key, (joined, count) in found.items()
    }


class _Misfit(Exception):
    pass


def _end_to_end(pieces: Sequence[Piece], arrays: Sequence[np.ndarray], axis: int) -> list[Piece]:
    placed, start = [], 0
    for piece, array in zip(pieces, arrays, strict=True):
        if axis >= array.ndim or array.ndim != arrays[0].ndim:
            raise _Misfit
        index = [range(size) for size in array.shape]
        index[axis] = range(start, start := start + array.shape[axis])
        placed.append(replace(piece, index=tuple(index)))
    return placed


def _join(pieces: Sequence[Piece]) -> Joined:
    groups: dict[tuple[Index | None, Hashable], list[Piece]] = {}
    for piece in pieces:
        groups.setdefault((piece.index, piece.term), []).append(piece)
    places = [
        Place(each.rank, each.index, copy, None if _agree(group[0], each) else group[0].rank)
        for group in groups.values()
        for copy, each in enumerate(group)
    ]
    most = max(map(len, groups.values()))
    count = most if any(each.differs_from is not None for each in places) else 1
    summed = len({term for _, term in groups}) > 1
    copies = tuple(
        _assembled([group[min(copy, len(group) - 1)] for group in groups.values()], summed)
        for copy in range(count)
    )
    if count == 1:
        places = [replace(each, copy=0) for each in places]
    spill.release()
    return Joined(copies, tuple(places), most > 1, summed)


def _agree(a: Piece, b: Piece) -> bool:
    return identical(_array(a), _array(b))


def _assembled(pieces: Sequence[Piece], summed: bool) -> np.ndarray:
    first = _array(pieces[0])
    scaled = summed or any(each.factor != 1 for each in pieces)
    if len(pieces) == 1 and pieces[0].index is None and not scaled:
        return first
    indices = [each.index or tuple(map(range, _array(each).shape)) for each in pieces]
    for array, index in zip(map(_array, pieces), indices, strict=True):
        if (array.ndim, array.dtype, array.shape) != (first.ndim, first.dtype, (*map(len, index),)):
            raise _Misfit
    shape = tuple(max(_end(each[axis]) for each in indices) for axis in range(first.ndim))
    whole = np.zeros(shape, first.dtype)
    if scaled and is_float(first):
        whole = widened(whole)  # so that our own sum adds next to no rounding
    covered = np.zeros(shape, bool)
    for piece, where in zip(pieces, map(selection, indices), strict=True):
        covered[where] = True
        if scaled:
            term = _array(piece).astype(whole.dtype)
            whole[where] += term if piece.factor == 1 else term * piece.factor
        else:
            whole[where] = piece.array
    overlap = not summed and sum(_array(each).size for each in pieces) != math.prod(shape)
    if overlap or not covered.all():
        raise _Misfit
    return np.asarray(whole, first.dtype)


def _end(along: range | tuple[int, ...]) -> int:
    return 0 if not along else along.stop if isinstance(along, range) else max(along) + 1


def _array(piece: Piece) -> np.ndarray:
    assert piece.array is not None
    return piece.array
