"""Puts the two questions together: is it the same maths, and is it as precise?"""

from dataclasses import replace

from parity.core.records import TensorResult
from parity.core.wording import listed
from parity.judge.constants import NARROW_EPS, WIDENING_SHOWS, WORSE_FORMULA, K
from parity.judge.summary import first_failure
from parity.judge.verdict import Verdict

_SAME_MATHS = (
    "In float64, with no compiler, the sides agree, so this is the same maths. Look for a cast to "
    "a narrower type, a formula that cancels, or code that runs only compiled or in this dtype."
)


def made_by_widening(maths: Verdict, written: Verdict) -> TensorResult | None:
    """The first failure in float64, if the runs as they are written show that it is none."""
    if not (first := first_failure(maths.rows)):
        return None
    place = (first.step, first.check, first.name)
    row = next((r for r in written.rows if (r.step, r.check, r.name) == place), None)
    if row is None or row.status == "fail":
        return None
    floor = next((each.floor.largest for each in written.compared if each.row is row), None)
    if floor is None or first.max_abs is None or row.max_abs is None:
        return first if row.status == "pass" else None
    return first if first.max_abs > WIDENING_SHOWS * (row.max_abs + floor) else None


def add_precision(maths: Verdict, written: Verdict) -> None:
    """`written` is the verdict on the runs as they are written. `maths` has no failure."""
    for row in (each for each in written.rows if each.step and each.status != "pass"):
        # What one side can't show as it is written has been judged in float64.
        no_gap = row.ratio is None and (row.status == "fail" or row.check == "update")
        if no_gap or row.check == "replicas":
            maths.rows.append(row)
    room = WORSE_FORMULA / K if written.tolerance.eps < NARROW_EPS else 1.0
    worse = []
    for each in (each for each in written.compared if each.row.step and each.row.ratio is not None):
        row, key = each.row, each.key.under("precision", each.key.check)
        if row.status == "inconclusive" and row.sensitivity:
            row.status = "pass"  # however much the reference rounds, the candidate is as near
        row.check, row.name, row.sensitivity = key.check, key.name, None
        maths.rows.append(row)
        maths.compared.append(replace(each, key=key))
        if row.status == "pass" and (row.ratio or 0.0) * room > K:
            worse.append(row.name)
    if worse:
        maths.note(
            f"In {listed(worse)}, the candidate rounds a few times worse than the reference."
        )
    maths.notes += [each for each in written.notes if each not in maths.notes]
    if (first := first_failure(maths.rows)) and first.check == "precision":
        maths.diagnosis.append(_SAME_MATHS)
