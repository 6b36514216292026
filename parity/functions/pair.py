"""Runs a `Pair`: any two functions of the same tensors."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.errors import CaseError
from parity.functions import backends, judging
from parity.functions.calibrating import calibrate
from parity.functions.calling import Caller, brief, cast, named, nudgeable, supplied
from parity.jobs import Job
from parity.running.ranks import on_ranks
from parity.running.remote import Remote
from parity.running.sides import Arrays
from parity.subjects import Pair
from parity.trace import Key, Trace

Copies = dict[str, list[np.ndarray]]
"""Each output's value on every rank or device that holds one; none where it is None."""


@dataclass(frozen=True)
class World:
    """The candidate's second argument."""

    size: int
    rank: int = 0


class _Here:
    """A candidate that runs once, in this process, and is called as a `Remote` is."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def each(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self._caller, method)(*args)]


def run(job: Job, subject: Pair) -> dict[str, Any]:
    given = supplied(subject.tensors)
    reference = Caller(job, lambda t: named(subject.reference(t), "the reference"), "the reference")
    calibrated = calibrate(job, reference, cast(given, job.dtype), nudgeable(given))
    if all(each is None for each in calibrated.outputs.values()):
        raise CaseError("the reference returned no tensors, so there is nothing to compare")

    times = {"reference": reference.seconds(calibrated.arrays)}
    verdict = judging.start(job, job.world_size, given, calibrated)
    found = None
    try:
        with _candidate(job, subject) as candidate:
            found = _outputs(candidate, calibrated.arrays)
            times["candidate"] = max(candidate.each("seconds", calibrated.arrays))
    except Exception as error:
        if found is None:
            raise
        # One that shards a shared module in place, say, can be judged all the same.
        verdict.note(f"The candidate is not timed: a second call gave {brief(error)}.")

    copies, lacking = found
    for name in dict.fromkeys([*calibrated.outputs, *copies, *lacking]):
        key = Key("outputs", name)
        if name in lacking:
            for check in ("outputs", "replicas"):
                verdict.fact(check, name, 1, f"it is missing or None on {lacking[name]}")
            continue
        expected: Trace = {key: calibrated.outputs[name]} if name in calibrated.outputs else {}
        floor = calibrated.floors.get(name)
        judging.compare_replicas(verdict, 1, key, expected, copies.get(name), floor)

    def in_float64(arrays: Arrays) -> Copies:
        with _candidate(job, subject) as candidate:
            return _outputs(candidate, arrays, float64=True)[0]

    judging.retry_in_float64(verdict, calibrated, in_float64)
    return {**verdict.fields(), "times": times}


def _outputs(
    candidate: Remote | _Here, arrays: Arrays, float64: bool = False
) -> tuple[Copies, dict[str, str]]:
    """The candidate's outputs, and the ranks that lack each output which others have."""
    names = candidate.each("compute", arrays, float64)
    union = list(dict.fromkeys(name for each in names for name in each))
    # Gathering is a collective: every rank must fetch the same outputs in the same order.
    shared = [name for name in union if all(name in each for each in names)]
    fetched = candidate.each("fetch", shared)
    copies: Copies = {}
    lacking = {}
    for name in union:
        has = [bool(each[name]) for each in fetched] if name in shared else None
        has = has or [name in each for each in names]
        if any(has) and not all(has):
            lacking[name] = "rank " + ", ".join(str(i) for i, each in enumerate(has) if not each)
        else:
            copies[name] = [array for each in fetched for array in each[name]]
    return copies, lacking


@contextlib.contextmanager
def _candidate(job: Job, subject: Pair) -> Iterator[Remote | _Here]:
    if backends.load(job.backend).A_PROCESS_PER_RANK:
        with on_ranks(job.world_size, _on_a_rank, job) as remote:
            yield remote
    else:
        yield _Here(_caller(job, subject, World(job.world_size)))


def _on_a_rank(job: Job) -> Caller:
    from parity.running.loading import build_subject

    subject, place = build_subject(job), backends.load(job.backend).process()
    assert isinstance(subject, Pair) and place is not None
    return _caller(job, subject, World(job.world_size, place[0]))


def _caller(job: Job, subject: Pair, world: World) -> Caller:
    what = "the candidate"
    return Caller(job, lambda t: named(subject.candidate(t, world), what), what)
