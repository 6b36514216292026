"""Recognises the form of a difference, and says it in a sentence."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from parity.judge.floors import Floor, K, distance
from parity.judge.placement import Held
from parity.results import HeatMap
from parity.trace import widened

_BLOCKS = 48


def forms(
    reference: np.ndarray,
    copies: Sequence[np.ndarray],
    floor: Floor,
    world_size: int,
    held: Held | None = None,
    weights: Mapping[str, np.ndarray] | None = None,
) -> Iterator[str]:
    """`copies` has one array, or each rank's where they differ. All have the reference's shape."""
    r = widened(reference)
    ranks = [widened(each) for each in copies]
    c = max(ranks, key=lambda each: distance(each, r).two)
    gap = distance(c, r).two
    if not gap or r.dtype.kind == "c" or not np.isfinite(r).all():
        return

    def same(a: np.ndarray, b: np.ndarray, scale: float = 1.0) -> bool:
        """Whether a form accounts for the gap: what is left is rounding, or next to nothing."""
        return distance(a, b).two <= min(0.25 * gap, max(K * scale * floor.two, 1e-3 * gap))

    def but_for_a_bias(a: np.ndarray) -> np.ndarray:
        """Less its mean row. A layer adds its bias after the sum that goes wrong."""
        return a - a.reshape(-1, a.shape[-1]).mean(axis=0)

    rows = (
        r.ndim > 1 and r.size >= 4 * r.shape[-1] and distance(but_for_a_bias(c - r)).two > gap / 2
    )
    if len(ranks) > 1:
        total = np.sum(ranks, axis=0)
        if same(total, r, world_size) or (
            rows and same(but_for_a_bias(total), but_for_a_bias(r), world_size)
        ):
            yield "The ranks' values sum to the reference: a sum over the ranks is missing."
            return
        if same(total / len(ranks), r):
            yield "The ranks' values average to the reference: a mean over the ranks is missing."
            return
        if 0 < len(wrong := [i for i, each in enumerate(ranks) if not same(each, r)]) < len(ranks):
            yield f"It is wrong on {_ranks(wrong)} only."

    if not c.any():
        yield "It is all zeros, and the reference is not."
        return
    factor = float((c * r).sum() / (r * r).sum()) if r.any() else 0.0
    if same(c, factor * r, max(1.0, abs(factor))) and (
        sentence := _factor(factor, world_size, r.size)
    ):
        yield sentence
        return
    if rows and (centred := but_for_a_bias(r)).any():
        factor = float((but_for_a_bias(c) * centred).sum() / (centred * centred).sum())
        if same(but_for_a_bias(c), factor * centred, max(1.0, abs(factor))):
            yield _factor(factor, world_size, r.size).replace("It is", "But for a bias, it is")
            return
    offset = (c - r).reshape(-1, r.shape[-1]).mean(axis=0) if r.ndim > 1 else c - r
    if r.ndim and same(c, r + offset):
        for name, weight in (weights or {}).items():
            if weight.shape == offset.shape and weight.any():
                bias = widened(weight)
                times = float((offset * bias).sum() / (bias * bias).sum())
                if same(c, r + times * bias) and r.shape[-1] > 1:
                    yield (
                        f"It is the reference plus an offset equal to {times:.3g} × {name}: that "
                        f"bias is added {1 + times:.3g} times instead of once."
                    )
                    return
        if r.size > offset.size:
            yield "It is the reference plus the same offset in every row, as from a bias."
            return
    # Sorting shrinks any difference among many values, so this needs a gap far above rounding.
    if r.size > 2 and gap > 4 * K * floor.two:
        left = distance(np.sort(c, axis=None), np.sort(r, axis=None))
        moved = np.count_nonzero(np.abs(c - r) > K * floor.largest)
        if left.two <= K * floor.two and left.largest <= K * floor.largest and moved > 1:
            yield "It has the right values in the wrong order."
            return
    yield from _slices(r, c, floor, world_size, held)


def _factor(factor: float, world_size: int, entries: int) -> str:
    near_one = f"1 {'+' if factor > 1 else '−'} {abs(factor - 1):.2g}"
    shown = near_one if abs(factor - 1) < 1e-4 else f"{factor:.6g}"
    sentence = f"It is the reference times a constant factor, {shown}"
    if world_size > 1 and abs(factor / world_size - 1) < 0.02:
        return f"{sentence}: N, the world size. A sum over the ranks may be done once too often."
    if world_size > 1 and abs(factor * world_size - 1) < 0.02:
        return f"{sentence}: 1/N, for world size N. A mean may stand where a sum belongs."
    return f"{sentence}." if entries > 1 else ""  # any number is some factor times another


def _slices(
    r: np.ndarray, c: np.ndarray, floor: Floor, world_size: int, held: Held | None
) -> Iterator[str]:
    wrong = np.abs(c - r) > K * floor.largest
    if 0 < (count := int(wrong.sum())) <= min(8, r.size // 100):
        yield f"Only {count} of its {r.size} entries {'is' if count == 1 else 'are'} wrong."
        return
    for axis, edges in _cuts(r.shape, world_size, held).items():
        parts = np.split(wrong, edges, axis)
        bad = [rank for rank, part in enumerate(parts) if part.any()]
        if 0 < len(bad) < sum(part.size > 0 for part in parts):
            yield f"It is wrong only in the slice of {_ranks(bad)}, along axis {axis}."
            return


def _cuts(shape: tuple[int, ...], world_size: int, held: Held | None) -> dict[int, list[int]]:
    """Where the shards meet: as stored for a weight, else as an even split of any axis would."""
    if held and held.shape == shape and held.axis is not None:
        sizes = [local[held.axis] for local in held.local_shapes]
        return {held.axis: list(itertools.accumulate(sizes))[:-1]}
    return {
        axis: [-(-size // world_size) * rank for rank in range(1, world_size)]
        for axis, size in reversed(list(enumerate(shape)))
        if size >= world_size
    }


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def heat_map(reference: np.ndarray, candidate: np.ndarray, held: Held | None) -> HeatMap | None:
    """Columns are the split axis if there is one, else the last; rows are all the other axes."""
    if reference.size < 2:
        return None
    split = held.axis if held and held.shape == reference.shape else None
    axis = reference.ndim - 1 if split is None else split
    with np.errstate(invalid="ignore"):
        error = np.where(candidate == reference, 0, np.abs(widened(candidate) - widened(reference)))
    error = np.moveaxis(error, axis, -1).reshape(-1, reference.shape[axis])
    shape = (error.shape[0], error.shape[1])
    for along, size in enumerate(shape):
        starts = np.linspace(0, size, min(size, _BLOCKS), endpoint=False).astype(int)
        error = np.maximum.reduceat(error, starts, axis=along)
    others = [str(each) for each in range(reference.ndim) if each != axis]
    return HeatMap(
        rows=f"{'axes' if len(others) > 1 else 'axis'} {', '.join(others)}" if others else "",
        columns=f"axis {axis}",
        shape=shape,
        values=[[float(f"{each:.3g}") for each in row] for row in error],
        column_boundaries=[] if split is None else _cuts(reference.shape, 0, held)[split],
    )
