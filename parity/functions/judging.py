"""What `Pair`, `Derivatives` and recorded traces share in reaching a verdict."""

from collections.abc import Callable, Mapping

import numpy as np

from parity.functions import backends
from parity.functions.calibrating import Calibrated
from parity.functions.calling import brief, cast
from parity.jobs import Job
from parity.judge.floors import Floor, distance
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict, listed
from parity.running.sides import Arrays
from parity.trace import Key, Trace, eps_of, is_float, is_whole


def start(job: Job, world_size: int, given: Arrays, calibrated: Calibrated) -> Verdict:
    tolerance = Tolerance(eps_of(job.dtype), job.atol, job.rtol)
    verdict = Verdict(tolerance, world_size, job.case.options.ignore)
    verdict.weights = {name: each for name, each in calibrated.arrays.items() if is_float(each)}
    verdict.notes += calibrated.notes
    ids = {name: each for name, each in given.items() if is_float(each) and is_whole(each)}
    if lost := [name for name, each in cast(ids, job.dtype).items() if np.any(each != ids[name])]:
        verdict.note(f"{job.dtype} rounds the whole numbers of {listed(lost)}, on both sides.")
    return verdict


def compare_replicas(
    verdict: Verdict,
    step: int,
    key: Key,
    expected: Trace,
    copies: list[np.ndarray] | None,
    floor: Floor | None,
) -> None:
    """Judge one tensor. `copies` is None if the candidate lacks it, and empty if it is None."""
    found: Trace = {} if copies is None else {key: None}
    agree = False
    if copies:
        agree = len(backends.distinct(copies)) == 1
        found[key] = copies[0] if agree else copies
    verdict.compare(step, expected, found, {key: floor} if floor else {})
    if copies and agree and len(copies) > 1:
        name = key.name if key.check == "outputs" else f"{key.name} ({key.check})"
        verdict.fact("replicas", name, step)


def retry_in_float64(
    verdict: Verdict,
    calibrated: Calibrated,
    candidate: Callable[[Arrays], Mapping[str, list[np.ndarray]]],
) -> None:
    """After a failure, say whether the gap survives in float64. The verdict stands either way."""
    first = verdict.first_failure()
    if first is None or first.ratio is None or calibrated.twin is None:
        return
    true, narrow = calibrated.twin.get(first.name), first.max_abs or 0.0
    if true is None or not is_float(true):
        return
    try:
        copies = candidate(cast(calibrated.arrays, "float64")).get(first.name)
    except Exception as error:
        verdict.note(f"The candidate can't be rerun in float64: {brief(error)}.")
        return
    if not copies or any(each.shape != true.shape for each in copies):
        return
    gap = max(distance(each, true).largest for each in copies)
    figures = f"largest error {gap:.3g}, against {narrow:.3g}"
    if gap > 1e-2 * narrow:
        sentence = (
            f"The gap survives in float64 ({figures}): the candidate computes something else, or "
            "casts to a narrower type."
        )
    else:
        sentence = (
            f"The gap shrinks in float64 ({figures}): the candidate loses more precision than the "
            "reference does, which is still a failure."
        )
    verdict.diagnosis.append(sentence)
