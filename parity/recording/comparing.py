"""Judges one recorded trace against another, a tensor at a time."""

import math
import shlex
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from parity.errors import CaseError, UsageError
from parity.functions import backends
from parity.functions.judging import compare_replicas
from parity.functions.noise import Noise, floors
from parity.judge.floors import Floor, in_any_order
from parity.judge.tensors import Tolerance, judge
from parity.judge.verdict import Verdict, listed
from parity.recording.files import File, open_trace
from parity.results import Check, Result
from parity.trace import Key, Trace, eps_of, is_float

Name = tuple[int, Check, str]
"""Step, check and name."""


@dataclass(frozen=True)
class _Joined:
    """One tensor, from all of the ranks that recorded it."""

    copies: list[np.ndarray] = field(default_factory=list)
    problem: str = ""


def compare_traces(
    a: Path, b: Path, atol: float | None = None, rtol: float | None = None
) -> Result:
    """`a` is the reference."""
    started = time.monotonic()
    reference, candidate = open_trace(a), open_trace(b)
    eps = max(file.index.eps or 0.0 for file in reference)
    tolerance = Tolerance(eps or eps_of("float32"), atol, rtol)
    if not tolerance.fixed and not eps:
        raise UsageError(
            f"{a}: the reference has no calibration. Pass --atol or --rtol, or record it in a loop "
            "over trace.runs()"
        )
    verdict = Verdict(tolerance, candidate[0].index.launch.world_size)
    known = {} if tolerance.fixed else _floors(reference, verdict)
    names = list(dict.fromkeys(name for file in reference + candidate for name in file.entries))
    fields: dict[str, Any]
    try:
        for name in names:
            _judge(verdict, name, reference, candidate, known.get(name))
        fields = verdict.fields()
    except CaseError as error:
        fields = {"status": "error", "message": str(error)}

    flags = [f"--{k}={v}" for k, v in {"atol": atol, "rtol": rtol}.items() if v is not None]
    dtype = next((each for each in ("bfloat16", "float16") if eps == eps_of(each)), None)
    return Result(
        id=f"{b} against {a}",
        op=b.stem or str(b),
        case=b.name or str(b),
        backend=candidate[0].index.backend,
        engine="recorded",
        world_size=verdict.world_size,
        dtype=f"mixed_{dtype}" if dtype else "float32" if eps == eps_of("float32") else "recorded",
        optimizer="none",
        mode="auto",
        seed=0,
        steps=len({step for step, _, _ in names}),
        reproduce=shlex.join(["parity", "compare", str(a), str(b), *flags]),
        seconds=time.monotonic() - started,
        **fields,
    )


def _judge(
    verdict: Verdict,
    name: Name,
    reference: Sequence[File],
    candidate: Sequence[File],
    floor: Floor | None,
) -> None:
    step, key = name[0], Key(*name[1:])
    ours, theirs = _joined(reference, name), _joined(candidate, name)
    expected: Trace = {}
    if ours:
        first, *others = backends.distinct(ours.copies) if ours.copies else [None]
        if first is not None and floor is None and is_float(first):
            floor = Noise.of(first, verdict.tolerance.eps).floor
        if problem := ours.problem or _disagreement(verdict, key, first, others, floor):
            raise reference[0].error(f"{key.name} ({key.check}, step {step}) {problem}")
        expected[key] = first
    if theirs and theirs.problem:
        verdict.fact(*key, step, f"it {theirs.problem}")
        return
    compare_replicas(verdict, step, key, expected, theirs.copies if theirs else None, floor)


def _disagreement(
    verdict: Verdict, key: Key, first: Any, others: Sequence[Any], floor: Floor | None
) -> str:
    rows = (judge(key, 1, first, each, floor or Floor(), verdict.tolerance) for each in others)
    if any(row.status == "fail" for row in rows):
        return "differs between the reference's own ranks; if those are shards, state their axis="
    return ""


def _joined(files: Sequence[File], name: Name) -> _Joined | None:
    having = [(file, file.entries[name]) for file in files if name in file.entries]
    if not having:
        return None
    if len({entry.axis for _, entry in having if entry.copies}) > 1:
        return _Joined(problem="has another axis= on some ranks than on others")
    copies = []
    for file, entry in having:
        read = file.copies(entry)
        copies += read * 2 if entry.replicated and len(read) == 1 else read  # replicas that agree
    axis = next((entry.axis for _, entry in having if entry.copies), None)
    # A plain tensor may exist on a few ranks only, as in a pipeline; a shard can't be left out.
    needed = [file for file, _ in having] if axis is None else files
    lacking = [f for f in needed if name not in f.entries or not f.entries[name].copies]
    if copies and lacking:
        ranks = ", ".join(str(file.index.launch.rank) for file in lacking)
        return _Joined(problem=f"is missing or None on rank {ranks}")
    if axis is None:
        return _Joined(copies)
    try:
        return _Joined([np.concatenate(copies, axis, casting="no")])
    except (TypeError, ValueError):
        shards = ", ".join(f"{each.dtype}{list(each.shape)}" for each in copies)
        return _Joined(problem=f"has shards that don't fit together along axis {axis}: {shards}")


def _floors(files: Sequence[File], verdict: Verdict) -> dict[Name, Floor]:
    """True zeros take their scale from the other tensors of the same check and step."""
    groups: dict[tuple[int, Check], dict[Name, Noise]] = defaultdict(dict)
    for file in files:
        for name, entry in file.entries.items():
            if noise := entry.noise:
                group = groups[name[:2]]
                if name in group and entry.axis is not None:
                    noise = _side_by_side(group[name], noise)
                elif name in group:
                    noise = replace(noise, nudges=noise.nudges | group[name].nudges)
                group[name] = noise
    peaks = [each.size.largest for group in groups.values() for each in group.values()]
    found: dict[Name, Floor] = {}
    outputs = [e for e in files[0].entries.values() if e.check in ("forward", "outputs")]
    order = max((in_any_order(files[0].shape(entry)) for entry in outputs), default=0.0)
    for group in groups.values():
        found |= floors(group, max(peaks), order)

    draws = min(file.index.draws for file in files if file.index.draws)
    verdict.note(
        f"The floors come from {draws} nudged runs of the reference, with no float64 twin."
    )
    still = {name[2]: None for group in groups.values() for name in group}
    unmeasured = {name[2]: None for file in files for name in file.entries if name[2] not in still}
    if unmeasured:
        verdict.note(
            f"No nudged run measured {listed(list(unmeasured))}: floats get eps times their size "
            "as a floor, and anything else must be equal."
        )
    return found


def _side_by_side(a: Noise, b: Noise) -> Noise:
    def both(x: Floor, y: Floor) -> Floor:
        return Floor(math.hypot(x.two, y.two), max(x.largest, y.largest))

    size, nudges = both(a.size, b.size), both(a.nudges, b.nudges)
    return Noise(a.entries + b.entries, max(a.eps, b.eps), size, nudges)
