"""What a run in float64 says of a failure: a bug, or a matter of precision."""

from parity.core.arrays import eps_of
from parity.judge import constants
from parity.judge.constants import K
from parity.judge.diagnosis import Cause
from parity.judge.floors import Floor, distance
from parity.judge.tensors import closest
from parity.judge.verdict import Compared, Verdict
from parity.loop.float64 import Rerun, Reruns, tensor_of

_EPS = eps_of("float32")


def may_be_a_cast(failure: Compared, plain: Rerun, eps: float) -> bool:
    return not (_has_shrunk(failure, plain) or _is_gross(failure, plain, eps))


def explain(
    verdict: Verdict, first: Compared, rerun: Rerun, plain: Rerun | None, reruns: Reruns
) -> None:
    """`rerun` is the exact one if there is one, and otherwise `plain`."""
    row, eps, gap = first.row, verdict.tolerance.eps, _gap_of(first, rerun)
    if not row.gap:
        return
    if _has_shrunk(first, rerun):
        problem = "the gap vanishes in float64, but is far more than the reference's own rounding"
        verdict.fact(first.key.under("precision", row.check), row.step, problem)
        cause = (
            f"The gap shrinks, to {gap:.3g}, once the code's own casts give float64 too, so it "
            "depends on precision: look for a cast to a narrower type than the reference's."
            if plain and not _has_shrunk(first, plain)
            else f"The gap shrinks in float64, to {gap:.3g}, so it depends on precision: look for "
            "a sum or a cast in too narrow a type. It is still more than the reference's own "
            "rounding."
        )
        verdict.diagnosis.append(Cause(cause))
        return
    steady = (
        row.norm == "float64"
        or _is_gross(first, rerun, eps)
        or bool(reruns.steady({tensor_of(first): rerun}))
    )
    if steady and (eps > constants.NARROW_EPS or rerun.exact or row.norm == "float64"):
        # Here a form stands out from rounding.
        verdict.diagnose(first, rerun.expected, rerun.found, _floor_of_forms(rerun))
    survives = f"The gap survives in float64 ({gap:.3g})"
    if not steady:
        cause = (
            "a tie, an epsilon that acts on entries near zero, or quantisation on one side only"
            if rerun.exact
            else "a cast to a narrower type, which stays in a float64 run"
        )
        changes = f"{survives}, but changes as rounding does when the inputs are nudged"
        verdict.diagnosis.append(Cause(f"{changes}: look for {cause}."))
    elif (
        row.norm != "entrywise"
        and not rerun.exact
        and rerun.gap.two <= constants.STAYS_IN_FLOAT32 * _EPS * distance(rerun.expected).two
    ):
        verdict.diagnosis.append(
            f"{survives}, but is no more than float32's rounding: it is a very small bug, or a "
            "part of the model computes in float32 whatever its policy."
        )
    else:
        verdict.diagnosis.append(f"{survives}: it is a bug, not rounding.")


def _gap_of(failure: Compared, rerun: Rerun) -> float:
    """In the failure's own norm."""
    gaps = {
        "2-norm": rerun.gap.two,
        "entrywise": max(rerun.gap.by_entry, rerun.gap.by_slice),
        "float64": failure.row.gap or 0.0,
    }
    return gaps.get(failure.row.norm or "", rerun.gap.largest)


def _has_shrunk(failure: Compared, rerun: Rerun) -> bool:
    return _gap_of(failure, rerun) <= constants.SHRUNK * (failure.row.gap or 0.0)


def _is_gross(failure: Compared, rerun: Rerun, eps: float) -> bool:
    """No cast to 16 bits could have made a gap of so many floors."""
    return closest(rerun.gap, failure.floor)[1] > K * max(1.0, eps_of("bfloat16") / eps)


def _floor_of_forms(rerun: Rerun) -> Floor:
    return distance(rerun.expected) * _EPS | rerun.scales.at_least(constants.CONSTANTS * _EPS)
