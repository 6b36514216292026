"""From the verdicts on a job's tensors to the verdict on the job."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.records import (
    CHECKS,
    Check,
    CheckStatus,
    Divergence,
    Status,
    TensorResult,
    WaiverRecord,
)
from parity.core.wording import listed
from parity.judge.waivers import Waiver

_DIRECTIONS: dict[Check, Literal["forward", "backward", "optimizer"]] = {
    **dict.fromkeys(("forward", "outputs", "loss"), "forward"),
    "gradient": "backward",
    **dict.fromkeys(("update", "state"), "optimizer"),
}


@dataclass(frozen=True)
class Waived:
    """One tensor that is under a waiver at one step."""

    waiver: Waiver
    step: int
    key: Key
    reason: str


def first_failure(rows: Sequence[TensorResult]) -> TensorResult | None:
    failures = [row for row in rows if row.status == "fail"]
    return min(failures, key=lambda r: (r.step, r.downstream, CHECKS.index(r.check)), default=None)


def badness(row: TensorResult) -> tuple[bool, bool, float]:
    ratio = row.ratio if row.ratio is not None else np.inf if row.status == "fail" else 0.0
    return row.status == "fail", row.status == "inconclusive", ratio


def summary(
    rows: Sequence[TensorResult], waived: Sequence[Waived], expected: Mapping[Check, bool], k: float
) -> dict[str, Any]:
    """Fields of a `Result`. `expected` says of each check that applies if it was asked for."""
    if not any(r.status != "pass" or (r.ratio is not None and 0 not in r.shape) for r in rows):
        raise CaseError("nothing was compared")
    rows = [*rows, *_without_evidence(rows, waived, expected)]
    checks: dict[Check, CheckStatus] = {}
    compared: dict[Check, tuple[int, int]] = {}
    ratios: dict[Check, float] = {}
    sensitivity: dict[Check, float] = {}
    for check in CHECKS:
        own = [row for row in rows if row.check == check]
        everything = {(row.step, row.name) for row in own}
        everything |= {(each.step, each.key.name) for each in waived if each.key.check == check}
        if not everything and check not in expected:
            continue
        checks[check] = max(own, key=badness).status if own else "not-run"
        judged = {(row.step, row.name) for row in own if row.status != "inconclusive"}
        compared[check] = len(judged), len(everything)
        if seen := [row.ratio for row in own if row.ratio is not None]:
            ratios[check] = max(seen)
        seen = [row.sensitivity for row in own if row.sensitivity is not None]
        if seen and checks[check] == "pass":
            sensitivity[check] = max(seen)

    status: Status = "pass"
    message, divergence = "", None
    if first := first_failure(rows):
        status, message = "fail", _failure_message(first, k)
        _mark_downstream(rows, first)
        divergence = Divergence(
            check=first.check,
            tensor=first.name,
            step=first.step,
            layer=first.layer,
            direction=_DIRECTIONS.get(first.check, ""),
        )
    elif blind := [row for row in rows if row.status == "inconclusive"]:
        status, message = "inconclusive", _blind_message(blind)
    elif sensitivity:
        message = _pass_message(sensitivity)
    steps = {0, 1, 2, max(rows, key=badness).step}
    return {
        "status": status,
        "checks": checks,
        "compared": compared,
        "steps_judged": len({row.step for row in rows} - {0}),
        "waivers": _records(waived),
        "notes": _notes(waived),
        "first_divergence": divergence,
        "message": message,
        "k": k,
        "ratios": ratios,
        "sensitivity": sensitivity,
        "tensors": _each_once([row for row in rows if row.step in steps or row.status == "fail"]),
    }


def _each_once(rows: Sequence[TensorResult]) -> list[TensorResult]:
    """Of several findings about one tensor the worst stands, with the notes of all."""
    findings: dict[tuple[int, Check, str], list[TensorResult]] = {}
    for row in rows:
        findings.setdefault((row.step, row.check, row.name), []).append(row)

    def merged(own: list[TensorResult]) -> TensorResult:
        note = "; ".join(dict.fromkeys(row.note for row in own if row.note))
        return max(own, key=badness).model_copy(update={"note": note})

    return [merged(own) if own[1:] else own[0] for own in findings.values()]


def _without_evidence(
    rows: Sequence[TensorResult], waived: Sequence[Waived], expected: Mapping[Check, bool]
) -> Iterator[TensorResult]:
    """An inconclusive row for each waiver that nothing covers, and each check that is empty."""
    statuses: dict[Check, set[CheckStatus]] = {check: set() for check in CHECKS}
    covers: dict[Check, set[Check]] = {check: set() for check in CHECKS}
    for row in rows:
        statuses[row.check].add(row.status)
    for each in waived:
        if each.waiver.covered_by:
            covers[each.key.check].add(each.waiver.covered_by)

    def holds(check: Check, leaning_on_it: frozenset[Check]) -> bool:
        if check in leaning_on_it or statuses[check] - {"pass"}:
            return False
        has_evidence = bool(statuses[check] or covers[check])
        return has_evidence and all(holds(c, leaning_on_it | {check}) for c in covers[check])

    firsts = {(each.key.check, each.waiver): each for each in reversed(waived)}
    for (check, waiver), each in firsts.items():
        if waiver.covered_by and not holds(waiver.covered_by, frozenset([check])):
            note = f"{each.reason}, and {waiver.covered_by}, which would cover that, did not pass"
            where: dict[str, Any] = {"name": each.key.name, "step": each.step, "note": note}
            yield TensorResult(check=check, status="inconclusive", downstream=True, **where)
    if all(row.status == "pass" for row in rows):  # or the job has stopped before it got there
        waived_checks = {each.key.check for each in waived}
        for check, asked in expected.items():
            if asked and not statuses[check] and check not in waived_checks:
                note = "neither side showed any, so nothing was compared"
                yield TensorResult(
                    check=check, name="every tensor", step=1, status="inconclusive", note=note
                )


def _records(waived: Sequence[Waived]) -> list[WaiverRecord]:
    names: dict[Waiver, dict[str, None]] = {}
    for each in waived:
        names.setdefault(each.waiver, {})[each.key.name] = None
    return [
        WaiverRecord(name=waiver.name, tensors=list(each), covered_by=waiver.covered_by)
        for waiver, each in names.items()
    ]


def _notes(waived: Sequence[Waived]) -> list[str]:
    names: dict[tuple[Waiver, str], set[str]] = {}
    for each in (each for each in waived if each.waiver.covered_by):
        group = names.setdefault((each.waiver, each.reason), set())
        group.add(each.key.name.partition(" (pass ")[0])
    return [
        f"{'Allowed' if waiver.is_judged else 'Left out'} {listed(sorted(each))}: {reason}. "
        f"`{waiver.covered_by}` covers that."
        for (waiver, reason), each in names.items()
    ]


def _when(row: TensorResult) -> str:
    before = "on resuming" if row.check == "checkpoint" else "before the first step"
    return f"step {row.step}" if row.step else before


def _failure_message(row: TensorResult, k: float) -> str:
    where = f"{row.check} fails at {row.name}, {_when(row)}"
    if row.ratio is None:
        return f"{where}: {row.note}."
    if row.norm == "fixed":
        figures = f"gap {row.gap:.3g} is over the fixed tolerance (floor) {row.floor:.3g}"
    elif row.norm == "float64":
        figures = f"gap {row.gap:.3g} in float64, where the floor is {row.floor:.3g}"
    elif row.norm == "entrywise":
        figures = (
            f"gap {row.gap:.3g}, floor {row.floor:.3g} of an entry's own scale "
            f"({row.ratio:.3g} times the floor; the limit is {k:g})"
        )
    elif not row.floor:
        figures = f"gap {row.gap:.3g}, floor 0: it must be exactly the same"
    else:
        figures = (
            f"gap {row.gap:.3g}, floor {row.floor:.3g} in the {row.norm} "
            f"({row.ratio:.3g} times the floor; the limit is {k:g})"
        )
    return f"{where}: {figures}{f'; {row.note}' if row.note else ''}."


def _mark_downstream(rows: Sequence[TensorResult], first: TensorResult) -> None:
    # A placement spoils no number, and the other weights of the same layer part with it.
    for row in rows:
        beside = (row.check, row.step, row.layer) == (first.check, first.step, first.layer)
        if row.status == "fail":
            row.downstream = not beside and "placement" not in (first.check, row.check)


def _pass_message(sensitivity: Mapping[Check, float]) -> str:
    """A step is judged far more coarsely than a pass, since the stored weights round it."""
    of_step = [each for check, each in sensitivity.items() if check in ("update", "state")]
    of_pass = [each for check, each in sensitivity.items() if check not in ("update", "state")]
    remark = f" ({max(of_step):.1e} in the optimizer's step)" if of_step and of_pass else ""
    return f"A relative error of {max(of_pass or of_step):.1e} would have failed{remark}."


def _blind_message(rows: Sequence[TensorResult]) -> str:
    """Of the first check that is blind, since those after it inherit its rounding."""
    rows = [each for each in rows if not each.downstream] or rows
    row = min(rows, key=lambda each: (CHECKS.index(each.check), -(each.sensitivity or 0.0)))
    where = f"{row.check} is inconclusive at {row.name}, {_when(row)}"
    if row.sensitivity is None:
        return f"{where}: {row.note}."
    advice = (
        "Raise the learning rate, or have the optimizer compute in float32 throughout."
        if row.check in ("update", "state")
        else "The reference itself loses that precision, as in a cancellation, a saturated "
        "softmax or a narrower type: try milder inputs or weights, or a wider dtype."
    )
    return (
        f"{where}: rounding alone is so large that only a relative error of {row.sensitivity:.2g} "
        f"would have failed. {advice}"
    )
