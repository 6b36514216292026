"""The verdict on one tensor."""

from dataclasses import dataclass

import numpy as np

from parity.core.arrays import eps_of, is_float, widened
from parity.core.keys import Key
from parity.core.records import TensorResult
from parity.judge.constants import MUST_SEE, MUST_SEE_IN_16_BITS, NARROW_EPS, K
from parity.judge.floors import Floor, chunks, distance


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

    size, gap = distance(reference), distance(candidate, reference)
    worst = _scan(reference, candidate, tolerance, row)
    if size.two and (other := distance(candidate).two):
        # The law of cosines, in a form that keeps its digits near 1.
        apart = abs(size.two - other)
        row.cosine = 1 - max(0.0, gap.two - apart) / size.two * (gap.two + apart) / other / 2
    if tolerance.fixed:
        row.norm, (row.ratio, row.gap, row.floor) = "fixed", worst
        limit = (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * size.largest
        row.sensitivity = limit / size.largest if size.largest else None
    else:
        in_two = (_over(gap.two, floor.two), gap.two, floor.two)
        in_max = (_over(gap.largest, floor.largest), gap.largest, floor.largest)
        row.norm = "2-norm" if in_two[0] >= in_max[0] else "max norm"
        row.ratio, row.gap, row.floor = in_two if row.norm == "2-norm" else in_max
        if size.largest:
            row.sensitivity = K * min(floor.two / size.two, floor.largest / size.largest)
    if floor.zero or not is_float(reference):
        row.sensitivity = None
        row.note = "truly zero" if floor.zero else ""

    if row.ratio > tolerance.k or (not is_float(reference) and np.any(reference != candidate)):
        return row
    blind = row.sensitivity is not None and row.sensitivity > tolerance.must_see(reference.dtype)
    # Whoever fixes the tolerance has chosen what it can see.
    row.status = "inconclusive" if blind and not tolerance.fixed else "pass"
    return row


def _structural_fault(key: Key, reference: np.ndarray, candidate: np.ndarray | None) -> str:
    if candidate is None:
        what = "gradient" if key.check == "gradient" else "value"
        return f"the candidate's {what} is None, and the reference has one"
    if candidate.shape != reference.shape:
        return f"its shape is {candidate.shape}, and the reference's is {reference.shape}"
    if candidate.dtype != reference.dtype:
        return f"its dtype is {candidate.dtype}, and the reference's is {reference.dtype}"
    if is_float(reference) and (odd := ~(np.isfinite(reference) & np.isfinite(candidate))).any():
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
            relative = np.divide(error, size, out=np.zeros_like(error), where=size > 0)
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
