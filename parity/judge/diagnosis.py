"""Recognises the form of a difference, and says it in a sentence."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from parity.core.arrays import widened
from parity.core.mesh import Mesh
from parity.core.pieces import Joined
from parity.core.records import Blame
from parity.judge import constants, ranks
from parity.judge.constants import K
from parity.judge.floors import Floor, distance
from parity.judge.scales import Scales


class Cause(str):
    """A sentence of a diagnosis that says why, so that no vaguer cause is added to it."""


class Difference:
    """Between a reference and a candidate whose copies all have its shape."""

    def __init__(
        self,
        reference: np.ndarray,
        joined: Joined,
        floor: Floor,
        mesh: Mesh,
        micro_batches: int = 1,
        is_reduced: bool = True,
    ) -> None:
        """`micro_batches` are each rank's, if they can be a factor in this tensor. Unless it
        `is_reduced` over the ranks, as an update is not, a factor says nothing of a collective."""
        self._joined, self._floor, self._mesh = joined, floor, mesh
        self._micro_batches, self._is_reduced = micro_batches, is_reduced
        right, copies = widened(reference), [widened(each) for each in joined.copies]
        scales = Scales.of(reference, by_entry=bool(floor.by_entry or floor.by_slice))
        shares = [each for each in (floor.by_entry, floor.by_slice) if each]
        self._limits = K * np.minimum(
            floor.largest, shares[-1] * scales.each(reference) if shares else np.inf
        )
        """For each entry."""
        # Masks that both sides have would drown every form.
        masks = ~np.isfinite(right) | (np.abs(right) > scales.masks_above)
        with np.errstate(invalid="ignore"):
            same = [(each == right) | (np.abs(each - right) <= self._limits) for each in copies]
        if masks.any() and all(each[masks].all() for each in same):
            right, *copies = (np.where(masks, 0, each) for each in (right, *copies))
            self._limits = np.where(masks, 0, self._limits)
            self._floor = distance(self._limits / K) if floor.by_entry else floor
        self._right, self._copies = right, copies
        gaps = [distance(each, right).two for each in copies]
        self.worst_copy = int(np.argmax(gaps))
        self._worst, self._gap = copies[self.worst_copy], gaps[self.worst_copy]

    def forms(
        self,
        biases: Mapping[str, np.ndarray],
        lookalikes: Iterable[tuple[str, np.ndarray]],
        native: Floor,
    ) -> Iterator[str]:
        """`lookalikes` are read only if no simpler form fits. They round by the `native` floor."""
        if not self._gap or self._right.dtype.kind == "c" or not np.isfinite(self._right).all():
            return
        if missing := self._missing_reduction():
            yield Cause(missing)
            return
        form = self._zeros() or self._factor() or self._offset(biases) or self._shift()
        form = form or self._order() or self._few() or self._one_row() or self._one_slice()
        matches = (Cause(text) for text, each in lookalikes if self._looks_like(each, native))
        where = "" if self._joined.summed else self._wrong_ranks()
        yield from filter(None, [form or next(matches, ""), where])

    def blame(self) -> Blame | None:
        """None for parts of a sum, and near the limit, where it is chance which entries cross."""
        places, finite = self._joined.places, np.isfinite(self._right)
        with np.errstate(invalid="ignore"):
            broken = [finite & ~np.isfinite(each) for each in self._copies]
            plain = self._far_over(self._worst) or any(each.any() for each in broken)
            if self._joined.summed or not plain or not (holders := ranks.holders(places)):
                return None
            wrong = [self._wrong(a) | b for a, b in zip(self._copies, broken, strict=True)]
        return Blame(mesh=self._mesh.sizes, holders=holders, wrong=ranks.holding(places, wrong))

    def _looks_like(self, other: np.ndarray, native: Floor) -> bool:
        scale = max(1.0, native.two / self._floor.two) if self._floor.two else 1.0
        return other.shape == self._worst.shape and self._same(self._worst, widened(other), scale)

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
        return np.asarray(np.abs(copy - self._right) > self._limits)

    def _far_over(self, copy: np.ndarray) -> bool:
        return bool((np.abs(copy - self._right) > constants.FAR_ABOVE_LIMIT * self._limits).any())

    def _right_but_for(self, wrong: np.ndarray) -> bool:
        """Whether those entries are plainly wrong, and the others are no more than rounding."""
        rest = np.where(wrong, 0, self._worst - self._right)
        within = distance(rest).two <= min(K * self._floor.two, constants.EXPLAINS * self._gap)
        return within and self._far_over(self._worst)

    def _wrong_ranks(self) -> str:
        if not self._far_over(self._worst):  # near the limit, it is chance which entries cross it
            return ""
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
                counts, mistakes = _counts_that_fit(factor, self._mesh, self._micro_batches)
                if counts or right.size > 1:  # any number is some factor times another
                    near_one = f"1 {'+' if factor > 1 else '−'} {abs(factor - 1):.2g}"
                    shown = near_one if abs(factor - 1) < 1e-4 else f"{factor:.6g}"
                    form = f"{opening} the reference times a constant factor, {shown}"
                    form += f": {', and also '.join(counts)}." if counts else "."
                    return Cause(f"{form} {mistakes}") if counts and self._is_reduced else form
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
                    return Cause(
                        f"It is the reference plus an offset equal to {times:.3g} × {name}: that "
                        f"bias is added {1 + times:.3g} times instead of once."
                    )
        if right.size == offset.size:
            return ""
        return "It is the reference plus the same offset in every row, as from a bias."

    def _order(self) -> str:
        right, found, limit = self._right, self._worst, self._floor * K
        if right.size <= 2 or not self._far_over(found):
            return ""
        sentence = "It has the right values in the wrong order"
        advice = "look for shards joined in another order, or a fused kernel cut as one block."
        for axis in reversed(range(right.ndim)):
            a, b = (
                np.moveaxis(each, axis, 0).reshape(right.shape[axis], -1) for each in (found, right)
            )
            if (
                1 < len(a) <= constants.MOST_SLICES_MATCHED
                and a.shape[1] >= constants.SHORTEST_SLICE
            ):
                nearest = ((b * b).sum(axis=1) - 2 * a @ b.T).argmin(axis=1)
                if len(set(nearest)) == len(a) and self._same(a, b[nearest]):
                    return Cause(f"{sentence} along axis {axis}: {advice}")
        left = distance(np.sort(found, axis=None), np.sort(right, axis=None))
        by_chance = constants.SORTED_BY_CHANCE * self._gap / right.size**0.5
        if left.two <= min(limit.two, by_chance) and left.largest <= limit.largest:
            return Cause(f"{sentence}: {advice}")
        return ""

    def _one_slice(self) -> str:
        wrong = self._wrong(self._worst)
        for axis, size in enumerate(wrong.shape if wrong.ndim > 1 else ()):
            others = tuple(each for each in range(wrong.ndim) if each != axis)
            slices = np.asarray(wrong.any(others, keepdims=True))
            if size > 2 and slices.sum() == 1 and self._right_but_for(slices):
                return f"It is wrong only at index {slices.argmax()} of axis {axis}."
        return ""

    def _one_row(self) -> str:
        wrong = self._wrong(self._worst)
        if wrong.ndim < 3 or wrong.size <= 2 * wrong.shape[-1]:
            return ""
        rows = np.asarray(wrong.any(-1, keepdims=True))
        if rows.sum() != 1 or not self._right_but_for(rows):
            return ""
        index = ", ".join(str(each) for each in np.argwhere(rows)[0][:-1])
        return f"{_counted(wrong)}, all in the row [{index}]."

    def _shift(self) -> str:
        """The entries that come in at the edge may be anything."""
        for axis, size in enumerate(self._right.shape):
            right, found = (np.moveaxis(each, axis, 0) for each in (self._right, self._worst))
            for a, b, way in ((found[1:], right[:-1], "later"), (found[:-1], right[1:], "earlier")):
                inside = distance(found[1:-1], right[1:-1]).two > constants.EXPLAINS * self._gap
                if size > 2 and inside and self._same(a, b):
                    return Cause(
                        f"It is the reference shifted by one position along axis {axis}, to the "
                        f"{way} index: look for an off-by-one in labels, position ids or where a "
                        "shard starts."
                    )
        return ""

    def _few(self) -> str:
        wrong = self._wrong(self._worst)
        count, size = int(wrong.sum()), wrong.size
        if 0 < count <= min(
            constants.FEW_WRONG, size * constants.FEW_WRONG_SHARE
        ) and self._right_but_for(wrong):
            return f"{_counted(wrong)}."
        return ""


def pure_factor(reference: np.ndarray, found: np.ndarray, floor: Floor) -> float | None:
    """The positive factor by which a tensor differs from the reference, if that is all."""
    size, gap = distance(reference).two, distance(found, reference).two
    if not size or not (factor := distance(found).two / size):
        return None
    left = distance(found, widened(reference) * factor).two
    allowed = min(
        constants.EXPLAINS * gap, max(constants.PURE_FACTOR * gap, K * factor * floor.two)
    )
    return factor if left <= allowed else None


def _counted(wrong: np.ndarray) -> str:
    count = int(wrong.sum())
    return f"Only {count} of its {wrong.size} entries {'is' if count == 1 else 'are'} wrong"


def _less_mean_row(a: np.ndarray) -> np.ndarray:
    """A layer adds its bias after the sum that goes wrong."""
    return a - a.reshape(-1, a.shape[-1]).mean(axis=0)


def _projection(a: np.ndarray, onto: np.ndarray) -> float:
    return float((a * onto).sum() / (onto * onto).sum()) if onto.any() else 0.0


def _counts_that_fit(factor: float, mesh: Mesh, micro_batches: int) -> tuple[list[str], str]:
    """Every count that the factor is, or is 1 over, and the mistakes that would give it."""
    sizes = {mesh.size: "the world size"}
    for size in set(mesh.shape) - {mesh.size}:
        axes = " or ".join(repr(name) for name, each in mesh.sizes.items() if each == size)
        sizes[size] = f"the size of the mesh axis {axes}"
    options = []
    for size, what in sizes.items():
        options += [
            (size, f"N, {what}", "A sum over the ranks may be done once too often."),
            (1 / size, f"1/N, where N is {what}", "A mean may stand where a sum belongs."),
        ]
    passes, losses = "the number of micro-batches", "The micro-batches' losses may"
    options += [
        (micro_batches, passes, f"{losses} not be divided by their number."),
        (1 / micro_batches, f"1 over {passes}", f"{losses} be divided by their number twice."),
    ]
    fits = [o for o in options if o[0] != 1 and abs(factor / o[0] - 1) < constants.NEAR_SIZE]
    return [count for _, count, _ in fits], " ".join(mistake for _, _, mistake in fits)
