"""The verdict on one tensor."""

from dataclasses import dataclass

import numpy as np

from parity.core.arrays import eps_of, is_float, widened
from parity.core.keys import Key
from parity.core.records import Norm, TensorResult
from parity.judge.constants import MUST_SEE, MUST_SEE_IN_16_BITS, NARROW_EPS, K
from parity.judge.floors import Floor, chunks, distance
from parity.judge.scales import Scales


@dataclass(frozen=True)
class Tolerance:
    """Calibrated, unless `atol` or `rtol` is given."""

    eps: float
    atol: float | None = None
    rtol: float | None = None

    @property
    def fixed(self) -> bool:
        return self.atol is not None or self.rtol is not None

    @property
    def k(self) -> float:
        return 1.0 if self.fixed else K

    def must_see(self, dtype: object) -> float:
        """The relative error that a check has to be able to see."""
        return MUST_SEE_IN_16_BITS if max(self.eps, eps_of(dtype)) > NARROW_EPS else MUST_SEE


def judge(
    key: Key,
    step: int,
    reference: np.ndarray,
    candidate: np.ndarray | None,
    floor: Floor,
    tolerance: Tolerance,
) -> TensorResult:
    row = TensorResult(
        check=key.check,
        name=key.name,
        step=step,
        status="fail",
        layer=key.layer,
        shape=reference.shape,
        note=_structural_fault(key, reference, candidate),
    )
    if row.note or candidate is None:
        return row

    scales = Scales.of(reference, by_entry=bool(floor.by_entry or floor.by_slice))
    size, gap = distance(reference), scales.distance(reference, candidate)
    worst = _scan(reference, candidate, tolerance, row)
    if size.two and (other := distance(candidate).two):
        # The law of cosines, in a form that keeps its digits near 1.
        apart = abs(size.two - other)
        row.cosine = 1 - max(0.0, gap.two - apart) / size.two * (gap.two + apart) / other / 2
    blind = False
    if tolerance.fixed:  # whoever fixes the tolerance has chosen what it can see
        row.norm, (row.ratio, row.gap, row.floor) = "fixed", worst
        limit = (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * scales.typical
        row.sensitivity = limit / scales.typical if limit < scales.typical else None
    else:
        row.norm, row.ratio, row.gap, row.floor = closest(gap, floor)
        if size.largest and is_float(reference):
            must_see = tolerance.must_see(reference.dtype)
            of_entry = _sensitivity(floor, scales, must_see)
            of_whole = K * floor.two / size.two
            of_factor = min(of_whole, K * floor.largest / size.largest)
            row.sensitivity = next((each for each in (of_entry, of_whole) if each < 1), of_factor)
            blind = of_factor >= must_see
    if floor.zero or not is_float(reference):
        row.sensitivity, blind = None, False
        row.note = "truly zero" if floor.zero else ""
    if row.ratio <= tolerance.k and (is_float(reference) or np.all(reference == candidate)):
        row.status = "inconclusive" if blind else "pass"
    return row


def closest(gap: Floor, floor: Floor) -> tuple[Norm, float, float, float]:
    """The norm in which a gap comes closest to its limit, with the ratio, the gap and the floor.

    A gap that is over the limit as a whole is never given as `entrywise`.
    """
    pairs: list[tuple[Norm, float, float]] = [
        ("2-norm", gap.two, floor.two),
        ("max norm", gap.largest, floor.largest),
    ]
    if max(_over(found, limit) for _, found, limit in pairs) <= K:
        shares = [(gap.by_entry, floor.by_entry), (gap.by_slice, floor.by_slice)]
        pairs += [("entrywise", found, limit) for found, limit in shares if limit]
    norm, found, limit = max(pairs, key=lambda each: _over(*each[1:]))
    return norm, _over(found, limit), found, limit


def _sensitivity(floor: Floor, scales: Scales, must_see: float) -> float:
    """The share of its scale by which any one entry could not be wrong without failing.

    Small slices count at their own scale, unless rounding is most of what they hold.
    """
    typical = K * min(
        floor.largest / scales.typical, floor.by_entry or np.inf, floor.by_slice or np.inf
    )
    own = K * min(floor.largest / scales.least, floor.by_slice) if floor.by_slice else np.inf
    return max(typical, own) if own <= must_see else typical


def _structural_fault(key: Key, reference: np.ndarray, candidate: np.ndarray | None) -> str:
    if candidate is None:
        what = "gradient" if key.check == "gradient" else "value"
        return f"the candidate's {what} is None, and the reference has one"
    if candidate.shape != reference.shape:
        return f"its shape is {candidate.shape}, and the reference's is {reference.shape}"
    if candidate.dtype != reference.dtype:
        return f"its dtype is {candidate.dtype}, and the reference's is {reference.dtype}"
    if is_float(reference) and not all(np.isfinite(a).all() for a in (reference, candidate)):
        odd = ~(np.isfinite(reference) & np.isfinite(candidate))
        ours, theirs = widened(reference[odd]), widened(candidate[odd])
        differ = ~((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
        if differ.any():
            first = int(np.argmax(differ))
            where = _index(int(np.flatnonzero(odd)[first]), reference.shape)
            return (
                f"{differ.sum()} non-finite entries don't match: at {list(where)} it is "
                f"{theirs[first]:.3g}, and the reference is {ours[first]:.3g}"
            )
    return ""


def _scan(
    reference: np.ndarray, candidate: np.ndarray, tolerance: Tolerance, row: TensorResult
) -> tuple[float, float, float]:
    """Fill in the row's entrywise figures. Returns ratio, gap and limit under fixed tolerances."""
    worst = (0.0, 0.0, tolerance.atol or 0.0)
    row.max_abs = row.max_rel = 0.0
    with np.errstate(all="ignore"):
        for start, (r, c) in chunks(reference, candidate):
            if tolerance.fixed:
                r, c = widened(r), widened(c)
            if not (finite := np.isfinite(r)).all():
                r, c = np.where(finite, r, 0), np.where(finite, c, 0)
            error, size = np.abs(c - r), np.abs(r)
            if error[at := int(error.argmax())] > row.max_abs:
                row.max_abs = float(error[at])
                row.max_abs_index = _index(start + at, reference.shape)
            relative = error / size
            if not np.isfinite(relative.max()):
                relative[size == 0] = 0
            if relative[at := int(relative.argmax())] > row.max_rel:
                row.max_rel = float(relative[at])
                row.max_rel_index = _index(start + at, reference.shape)
            if tolerance.fixed:
                limit = (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * size
                ratio = np.where(error > 0, error / limit, 0)
                at = int(ratio.argmax())
                worst = max(worst, (float(ratio[at]), float(error[at]), float(limit[at])))
    return worst


def _over(gap: float, floor: float) -> float:
    return gap / floor if floor else np.inf if gap else 0.0


def _index(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(each) for each in np.unravel_index(flat, shape))
