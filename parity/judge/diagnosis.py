"""Recognises the form of a difference, and says it in a sentence."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from parity.core.arrays import widened
from parity.core.mesh import Mesh
from parity.core.pieces import Joined, Place
from parity.core.records import HeatMap
from parity.judge import constants, ranks
from parity.judge.constants import K
from parity.judge.floors import Floor, distance


class Difference:
    """Between a reference and a candidate whose copies all have its shape."""

    def __init__(self, reference: np.ndarray, joined: Joined, floor: Floor, mesh: Mesh) -> None:
        self._joined, self._floor, self._mesh = joined, floor, mesh
        self._right = right = widened(reference)
        self._copies = [widened(each) for each in joined.copies]
        self._worst = max(self._copies, key=lambda each: distance(each, right).two)
        self._gap = distance(self._worst, right).two

    def forms(self, biases: Mapping[str, np.ndarray]) -> Iterator[str]:
        if not self._gap or self._right.dtype.kind == "c" or not np.isfinite(self._right).all():
            return
        if missing := self._missing_reduction():
            yield missing
            return
        where = "" if self._joined.summed else self._wrong_ranks()
        if (
            form := self._zeros()
            or self._factor()
            or self._offset(biases)
            or self._order()
            or self._few()
        ):
            yield form
        if where:
            yield where

    def _same(self, a: np.ndarray, b: np.ndarray, scale: float = 1.0) -> bool:
        """Whether a form accounts for the gap: what is left is rounding, or next to nothing."""
        small = max(K * scale * self._floor.two, constants.NEXT_TO_NOTHING * self._gap)
        return distance(a, b).two <= min(constants.EXPLAINS * self._gap, small)

    def _differs_by_row(self) -> bool:
        """Whether most of the gap is left once a bias has been taken out."""
        right = self._right
        if right.ndim < 2 or right.size < 4 * right.shape[-1]:
            return False
        return distance(_less_mean_row(self._worst - right)).two > self._gap / 2

    def _wrong(self, copy: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(copy - self._right) > K * self._floor.largest)

    def _wrong_ranks(self) -> str:
        wrong = [self._wrong(each) for each in self._copies]
        return ranks.wrong_ranks(self._joined.places, wrong, self._mesh)

    def _missing_reduction(self) -> str:
        if len(self._copies) < 2:
            return ""
        right, by_row = self._right, self._differs_by_row()
        for over, group in ranks.reductions(self._joined, self._mesh):
            total, count = np.sum([self._copies[each] for each in group], axis=0), len(group)
            if self._same(total, right, count) or (
                by_row and self._same(_less_mean_row(total), _less_mean_row(right), count)
            ):
                return f"The ranks' values sum to the reference: a sum over {over} is missing."
            if self._same(total / count, right):
                return f"The ranks' values average to the reference: a mean over {over} is missing."
        return ""

    def _zeros(self) -> str:
        return "" if self._worst.any() else "It is all zeros, and the reference is not."

    def _factor(self) -> str:
        pairs = [("It is", self._worst, self._right)]
        if self._differs_by_row():
            found, right = _less_mean_row(self._worst), _less_mean_row(self._right)
            pairs.append(("But for a bias, it is", found, right))
        for opening, found, right in pairs:
            factor = _projection(found, right)
            if self._same(found, factor * right, max(1.0, abs(factor))):
                cause = _cause_of_factor(factor, self._mesh)
                if cause or right.size > 1:  # any number is some factor times another
                    near_one = f"1 {'+' if factor > 1 else '−'} {abs(factor - 1):.2g}"
                    shown = near_one if abs(factor - 1) < 1e-4 else f"{factor:.6g}"
                    return f"{opening} the reference times a constant factor, {shown}{cause}."
        return ""

    def _offset(self, biases: Mapping[str, np.ndarray]) -> str:
        right, found = self._right, self._worst
        if not right.ndim:
            return ""
        offset = (found - right).reshape(-1, right.shape[-1]).mean(axis=0)
        if not self._same(found, right + offset):
            return ""
        for name, bias in biases.items():
            if bias.shape == offset.shape and bias.size > 1:
                times = _projection(offset, widened(bias))
                if self._same(found, right + times * widened(bias)):
                    return (
                        f"It is the reference plus an offset equal to {times:.3g} × {name}: that "
                        f"bias is added {1 + times:.3g} times instead of once."
                    )
        several_rows = right.size > offset.size
        return (
            "It is the reference plus the same offset in every row, as from a bias." * several_rows
        )

    def _order(self) -> str:
        limit = self._floor * K
        if self._right.size <= 2 or self._gap <= constants.FAR_ABOVE_LIMIT * limit.two:
            return ""
        left = distance(np.sort(self._worst, axis=None), np.sort(self._right, axis=None))
        moved = np.count_nonzero(self._wrong(self._worst)) > 1
        if moved and left.two <= limit.two and left.largest <= limit.largest:
            return "It has the right values in the wrong order."
        return ""

    def _few(self) -> str:
        count, size = int(self._wrong(self._worst).sum()), self._right.size
        if 0 < count <= min(constants.FEW_WRONG, size * constants.FEW_WRONG_SHARE):
            return f"Only {count} of its {size} entries {'is' if count == 1 else 'are'} wrong."
        return ""


def _less_mean_row(a: np.ndarray) -> np.ndarray:
    """A layer adds its bias after the sum that goes wrong."""
    return a - a.reshape(-1, a.shape[-1]).mean(axis=0)


def _projection(a: np.ndarray, onto: np.ndarray) -> float:
    return float((a * onto).sum() / (onto * onto).sum()) if onto.any() else 0.0


def _cause_of_factor(factor: float, mesh: Mesh) -> str:
    sizes = {mesh.size: "the world size"}
    for size in set(mesh.shape) - {mesh.size}:
        axes = " or ".join(repr(name) for name, each in mesh.sizes.items() if each == size)
        sizes[size] = f"the size of the mesh axis {axes}"
    for size, what in sizes.items():
        if size > 1 and abs(factor / size - 1) < constants.NEAR_SIZE:
            return f": N, {what}. A sum over the ranks may be done once too often"
        if size > 1 and abs(factor * size - 1) < constants.NEAR_SIZE:
            return f": 1/N, where N is {what}. A mean may stand where a sum belongs"
    return ""


def heat_map(reference: np.ndarray, found: np.ndarray, places: Sequence[Place]) -> HeatMap | None:
    """Columns are the last axis that is split, else the last; rows are all the other axes."""
    if reference.size < 2:
        return None
    split = ranks.split_axes(places)
    axis = split[-1] if split else reference.ndim - 1
    with np.errstate(invalid="ignore"):
        error = np.where(found == reference, 0, np.abs(widened(found) - widened(reference)))
    error = np.moveaxis(error, axis, -1).reshape(-1, reference.shape[axis])
    rows, columns = error.shape
    for along, size in enumerate((rows, columns)):
        blocks = min(size, constants.HEAT_MAP_BLOCKS)
        starts = np.linspace(0, size, blocks, endpoint=False).astype(int)
        error = np.maximum.reduceat(error, starts, axis=along)
    others = [each for each in range(reference.ndim) if each != axis]
    cuts = {each: ranks.boundaries(places, each, reference.shape[each]) for each in split}
    outer = others[0] if others else axis
    return HeatMap(
        rows=f"{'axes' if len(others) > 1 else 'axis'} {', '.join(map(str, others))}"
        * bool(others),
        columns=f"axis {axis}",
        shape=(rows, columns),
        values=[[float(f"{each:.3g}") for each in row] for row in error],
        row_boundaries=[
            at * rows // reference.shape[outer] for at in cuts.get(outer, ()) if others
        ],
        column_boundaries=cuts.get(axis, []),
    )
