"""Puts the two questions together: is it the same maths, and is it as precise?"""

from collections.abc import Sequence
from dataclasses import replace

from parity.core.arrays import eps_of
from parity.core.records import TensorResult
from parity.core.wording import listed
from parity.judge.constants import NARROW_EPS, WIDENING_SHOWS, K
from parity.judge.summary import first_failure
from parity.judge.verdict import Verdict
from parity.subjects.script.recording import Rank

_SAME_MATHS = (
    "In float64, with no compiler, the sides agree, so this is the same maths. Look for a cast to "
    "a narrower type, a formula that cancels, or code that runs only compiled or in this dtype."
)


def narrower_casts(reference: Rank, ranks: Sequence[Rank], eps: float) -> list[str]:
    """The types that only the candidate casts to, of those coarser than `eps`."""
    theirs = {name for run in ranks for step in run.steps.values() for name in step.casts}
    ours = {name for step in reference.steps.values() for name in step.casts}
    return sorted(name for name in theirs - ours if "float" in name and eps_of(name) > eps)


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
        is_coarse = written.tolerance.eps > NARROW_EPS
        return first if row.status == "pass" and not is_coarse else None
    return first if first.max_abs > WIDENING_SHOWS * (row.max_abs + floor) else None


def add_precision(maths: Verdict, written: Verdict, room: float) -> None:
    """`written` is the verdict on the runs as they are written. `maths` has no failure."""
    same = {(each.row.step, each.row.name) for each in maths.compared}

    def counts(row: TensorResult) -> bool:
        """An output that means something else has no precision to compare."""
        return row.step > 0 and (row.check != "forward" or (row.step, row.name) in same)

    for row in (each for each in written.rows if counts(each) and each.status != "pass"):
        # What one side can't show as it is written has been judged in float64.
        no_gap = row.ratio is None and (row.status == "fail" or row.check == "update")
        if no_gap or row.check == "replicas":
            maths.rows.append(row)
    worse = []
    for each in (
        each for each in written.compared if counts(each.row) and each.row.ratio is not None
    ):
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
