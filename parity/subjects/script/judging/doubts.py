"""Further runs, for a verdict that the usual ones leave open to doubt."""

import math

from parity.core.arrays import widened
from parity.core.keys import Key
from parity.core.records import TensorResult
from parity.judge import constants
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.deferred import gradient_of
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank

DAMPING = 2.0**-20
"""A power of two, which changes no digit of a gradient."""
NEAR_LIMIT = 8 * constants.K
"""In floors. A gap within this earns more draws, in case the first few were all small."""
TIE_COSINE = 0.98
"""A tie moves a few samples' part in a gradient, and leaves its direction nearly as it was."""
TIE_REACH = 16
"""In eps."""
_SAME_NORM = 0.02


def may_be_a_tie(verdict: Verdict) -> bool:
    """ReLU, max and top-k may rightly go either way where rounding decides."""
    first = verdict.first_failure()
    if not first or first.factor or (first.row.cosine or 0.0) < TIE_COSINE:
        return False
    jumped = first.row.check == "forward" and (first.row.ratio or 0.0) > NEAR_LIMIT
    return jumped or first.row.check == "gradient"


def excuse_jumps(verdict: Verdict, wholes: Wholes, base: Rank, up: Rank, down: Rank) -> None:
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


def norm_of_reference(wholes: Wholes, run: Rank, step: int) -> float:
    found = (each.read(run, "gradient", step) for each in wholes.values())
    return math.hypot(*(distance(each).two for each in found if each is not None))


def compare_unclipped_norms(verdict: Verdict, placement: Placement, damped: Rank) -> None:
    """Clipping hides a factor that all gradients share, such as a sum for a mean. It does not
    clip those of a loss that has been made tiny."""
    wholes, step = placement.wholes, 1
    found = (gradient_of(placement, each, step).first for each in placement.placed)
    theirs = math.hypot(*(distance(each).two for each in found if each is not None))
    factor = theirs / (norm_of_reference(wholes, damped, step) or math.nan)
    problem = (
        f"with a loss too small to be clipped, it is {factor:.4g} times the reference's: look for "
        "a sum where a mean belongs, or the reverse"
    )
    key = Key("gradient", "the norm before clipping", "", "named")
    verdict.fact(key, step, problem * (abs(factor - 1) > _SAME_NORM))


def was_clipped(wholes: Wholes, base: Rank, damped: Rank, step: int) -> bool:
    plain, tiny = (norm_of_reference(wholes, run, step) for run in (base, damped))
    return tiny / DAMPING > (1 + _SAME_NORM) * plain
