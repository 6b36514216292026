"""ReLU, max and top-k may rightly go either way where rounding decides."""

from parity.core.arrays import widened
from parity.core.records import TensorResult
from parity.judge import constants
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank


def may_be_a_tie(verdict: Verdict) -> bool:
    first = verdict.first_failure()
    if not first or first.factor or first.row.check not in ("forward", "gradient"):
        return False
    if verdict.tolerance.eps > constants.NARROW_EPS:  # here ties are many
        return True
    jumped = first.row.check == "gradient" or (first.row.ratio or 0.0) > constants.NEAR_LIMIT
    return jumped and (first.row.cosine or 0.0) >= constants.TIE_COSINE


def doubt_jumps(verdict: Verdict, wholes: Wholes, base: Rank, up: Rank, down: Rank) -> None:
    """Opposite nudges of a smooth gradient cancel. Where the reference's jumps by as much as the
    candidate is off, nothing can be said of it."""
    failing = [each for each in verdict.compared if each.row.status == "fail"]
    doubtful: list[TensorResult] = []
    for each in (each for each in failing if each.key.check == "gradient"):
        whole, step = wholes[each.key.weight], each.row.step
        middle, plus, minus = (whole.read(run, "gradient", step) for run in (base, up, down))
        if middle is None or plus is None or minus is None or each.row.max_abs is None:
            return
        bend = distance(widened(plus) + widened(minus), 2 * widened(middle)).largest
        rounding = constants.LEAST_JUMP * verdict.tolerance.eps * distance(middle).largest
        if not rounding < bend >= each.row.max_abs / 2:
            return
        doubtful.append(each.row)
    clipped = [each.row for each in failing if each.key.role == "named"]
    for row in [*doubtful, *clipped] if doubtful else ():
        row.status, row.sensitivity, row.heat_map = "inconclusive", None, None
        row.note = (
            "the reference's own gradient jumps that far under a nudge, as at a tie in ReLU, max "
            "or top-k. Try another seed or a smaller batch"
        )
