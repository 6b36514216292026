"""Clipping hides a factor that all gradients share, such as a sum for a mean.

It does not clip the gradients of a loss that has been made tiny, so both sides run once more so.
"""

import math

from parity.core.keys import Key
from parity.judge.constants import DAMPED, DAMPING, SHRUNK_GRADIENT, K
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.deferred import gradient_of
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank

NORM = Key("gradient", "the norm before clipping", "", "named")


def norm_of(wholes: Wholes, run: Rank, step: int) -> float:
    found = (each.read(run, "gradient", step) for each in wholes.values())
    return math.hypot(*(distance(each).two for each in found if each is not None))


def was_clipped(wholes: Wholes, base: Rank, damped: Rank) -> bool:
    """At the first step, where both runs have the same weights."""
    return norm_of(wholes, base, 1) < SHRUNK_GRADIENT * norm_of(wholes, damped, 1) / DAMPING


def compare_norms(verdict: Verdict, placement: Placement, base: Rank, damped: Rank) -> None:
    """`placement` is of the candidate's damped run."""
    wholes = placement.wholes
    for step in (number for number, each in base.steps.items() if not each.skipped):
        ours, plain = norm_of(wholes, damped, step), norm_of(wholes, base, step)
        if ours > DAMPED * plain:
            problem = (
                "the gradients are rescaled even when the loss is tiny, which hides any factor "
                "that they share. Clip with torch.nn.utils.clip_grad_norm_, or turn clipping off"
            )
            verdict.fact(NORM, step, problem, if_so="inconclusive")
        elif ours:
            found = (gradient_of(placement, each, step).first for each in placement.placed)
            factor = math.hypot(*(distance(each).two for each in found if each is not None)) / ours
            judged = [
                c for c in verdict.compared if (c.row.step, c.key.check) == (step, "gradient")
            ]
            limit = K * math.hypot(*(each.floor.two for each in judged)) / plain
            problem = (
                f"with a loss too small to be clipped, it is {factor:.6g} times the reference's: "
                "look for a sum where a mean belongs, or for another divisor"
            )
            verdict.fact(NORM, step, "" if abs(factor - 1) <= limit else problem)
