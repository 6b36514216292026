"""Judges one recorded trace against another, a tensor at a time."""

import shlex
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parity.calibrate.noise import Noise, floors_of, in_any_order
from parity.core.arrays import eps_of, is_float
from parity.core.errors import CaseError, UsageError
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Joined, Piece, join
from parity.core.results import Result
from parity.core.wording import listed
from parity.judge.floors import Floor
from parity.judge.step import Expected, Step, judge_step
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.traces.files import File, open_trace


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
    verdict = Verdict(tolerance, Mesh((len(candidate),)))
    known = {} if tolerance.fixed else _floors(reference, verdict)
    names = list(dict.fromkeys(name for file in reference + candidate for name in file.entries))
    fields: dict[str, Any]
    try:
        for step, key in names:
            _judge(verdict, step, key, reference, candidate, known.get((step, key)))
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
        world_size=len(candidate),
        dtype=f"mixed_{dtype}" if dtype else "float32" if eps == eps_of("float32") else "recorded",
        optimizer="none",
        mode="auto",
        seed=0,
        steps=len({step for step, _ in names}),
        reproduce=shlex.join(["parity", "compare", str(a), str(b), *flags]),
        seconds=time.monotonic() - started,
        **fields,
    )


def _judge(
    verdict: Verdict,
    step: int,
    key: Key,
    reference: Sequence[File],
    candidate: Sequence[File],
    floor: Floor | None,
) -> None:
    ours, theirs = _joined(reference, step, key), _joined(candidate, step, key)
    if ours:
        if floor is None and ours.first is not None and is_float(ours.first):
            floor = Noise.of(ours.first, verdict.tolerance.eps).floor
        problem = ours.problem
        if len(ours.copies) > 1 and not verdict.passes(key, ours.first, ours, floor or Floor()):
            apart = (
                "differs between the reference's own ranks; if those are shards, state their axis="
            )
            problem = problem or apart
        if problem:
            raise reference[0].error(f"{key.name} ({key.check}, step {step}) {problem}")
    expected, found = {key: ours.first} if ours else {}, {key: theirs} if theirs else {}
    judge_step(verdict, step, Expected(expected, {key: floor} if floor else {}), Step(found))


def _joined(files: Sequence[File], step: int, key: Key) -> Joined | None:
    entries = [file.entries.get((step, key)) for file in files]
    if not any(entries):
        return None
    axes = {entry.axis for entry in entries if entry and entry.copies}
    if len(axes) > 1:
        return Joined(problem="has another axis= on some ranks than on others")
    missing: list[np.ndarray | None] = [None]
    axis, pieces = next(iter(axes), None), []
    for rank, (file, entry) in enumerate(zip(files, entries, strict=True)):
        # A plain tensor may exist on a few ranks only, as in a pipeline; a shard can't be left out.
        if entry or axis is not None:
            copies = file.copies(entry) if entry else []
            copies *= 2 if entry and entry.replicated and len(copies) == 1 else 1  # they agreed
            for number, array in enumerate([*copies] or missing):
                pieces.append(Piece(rank if len(files) > 1 else number, array, along=axis))
    return join(pieces)


def _floors(files: Sequence[File], verdict: Verdict) -> dict[tuple[int, Key], Floor]:
    steps: dict[int, dict[Key, Noise]] = defaultdict(dict)
    for file in files:
        for (step, key), entry in file.entries.items():
            if (noise := entry.noise) and (earlier := steps[step].get(key)):
                noise = (
                    noise.raised_to(earlier.nudges) if entry.axis is None else earlier.beside(noise)
                )
            if noise:
                steps[step][key] = noise
    scale = max(
        (each.size.largest for noise in steps.values() for each in noise.values()), default=0.0
    )
    outputs = [e for e in files[0].entries.values() if e.check in ("forward", "outputs")]
    order = max((in_any_order(files[0].shape(entry)) for entry in outputs), default=0.0)
    floors = {
        (step, key): floor
        for step, noise in steps.items()
        for key, floor in floors_of(noise, dict.fromkeys(noise, order), scale).items()
    }

    draws = min(file.index.draws for file in files if file.index.draws)
    verdict.note(
        f"The floors come from {draws} nudged runs of the reference, with no float64 twin."
    )
    measured = {key.name for _, key in floors}
    names = dict.fromkeys(key.name for file in files for _, key in file.entries)
    if unmeasured := [name for name in names if name not in measured]:
        verdict.note(
            f"No nudged run measured {listed(unmeasured)}: floats get eps times their size "
            "as a floor, and anything else must be equal."
        )
    return floors
