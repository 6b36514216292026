"""Packs each job's details for the page, in compressed chunks that it opens on demand."""

import base64
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from parity.core.records import Record, TensorResult
from parity.core.results import Result
from parity.core.wording import percent, printable, shorten, worst_tensors
from parity.report.logs import for_the_page

JOBS_PER_CHUNK = 50
_TENSOR_FIELDS = (
    *("check", "name", "step", "status", "shape", "norm", "gap", "floor", "ratio", "note"),
    *("max_abs", "max_abs_index", "max_rel", "max_rel_index", "downstream", "layer"),
)
_JOB_FIELDS = (
    *("k", "seed", "steps", "accumulate", "seconds", "times", "sensitivity", "collectives"),
    *("diagnosis", "notes", "unexercised", "drift", "reproduce", "tensors_left_out", "compared"),
    "checks",
    "waivers",
)


@dataclass(frozen=True)
class Allowance:
    """How much of each job the page holds. None is everything."""

    passing_tensors: int | None = None
    other_tensors: int | None = None
    heat_maps: int | None = None
    characters: int | None = None
    weights: int | None = None


# The first that fits is used. Passing jobs give way first.
_ALLOWANCES = (
    Allowance(),
    Allowance(40, None, 8, 50_000),
    Allowance(12, 200, 4, 20_000),
    Allowance(6, 60, 2, 10_000, 200),
    Allowance(3, 20, 1, 4_000, 50),
    Allowance(1, 3, 0, 1_000, 10),
    Allowance(0, 1, 0, 300, 0),
)


def pack(results: Sequence[Result], budget: int) -> tuple[list[str], Allowance]:
    """The chunks, in `budget` characters if any allowance gets them there."""
    for allowance in _ALLOWANCES[:-1]:
        # An estimate saves compressing a huge run several times over.
        if len(results) > 10 * JOBS_PER_CHUNK and _estimate(results, allowance) > 1.3 * budget:
            continue
        chunks = _chunks(results, allowance)
        if sum(map(len, chunks)) <= budget:
            return chunks, allowance
    return _chunks(results, _ALLOWANCES[-1]), _ALLOWANCES[-1]


def to_json(value: Any) -> str:
    return json.dumps(_compact(value), separators=(",", ":"), allow_nan=False)


def _estimate(results: Sequence[Result], allowance: Allowance) -> float:
    sample = results[:: len(results) // (2 * JOBS_PER_CHUNK)]
    return sum(map(len, _chunks(sample, allowance))) * len(results) / len(sample)


def _chunks(results: Sequence[Result], allowance: Allowance) -> list[str]:
    chunks = []
    for start in range(0, len(results), JOBS_PER_CHUNK):
        jobs = [_details(result, allowance) for result in results[start : start + JOBS_PER_CHUNK]]
        chunks.append(base64.b64encode(zlib.compress(to_json(jobs).encode())).decode())
    return chunks


def _details(result: Result, allowance: Allowance) -> dict[str, Any]:
    limit = allowance.passing_tensors if result.status == "pass" else allowance.other_tensors
    tensors = result.tensors
    if limit is not None:
        kept = set(map(id, worst_tensors(tensors, limit)))
        tensors = [tensor for tensor in tensors if id(tensor) in kept]
    mapped = [tensor for tensor in tensors if tensor.heat_map]
    return {
        "message": shorten(result.message, allowance.characters),
        "logs": for_the_page(shorten(result.details, allowance.characters), result.message),
        "steps_judged": _steps_judged(result),
        "first": result.first_divergence,
        "blame": result.blame,
        "tensors": _columns(tensors),
        "tensor_count": len(result.tensors) + result.tensors_left_out,
        "heat_maps": [
            {"name": t.name, "check": t.check, "step": t.step, **dict(t.heat_map or {})}
            for t in mapped[: allowance.heat_maps]
        ],
        "plan": result.plan[: allowance.weights],
        "split": None if result.split_fraction is None else percent(result.split_fraction),
        "sides": {name: each.model_dump() for name, each in result.sides.items()},
        "weight_count": len(result.plan),
        **{name: getattr(result, name) for name in _JOB_FIELDS},
    }


def _steps_judged(result: Result) -> int | None:
    """An earlier release did not count them, but a job that passes has taken them all."""
    if result.steps_judged is None and result.status == "pass":
        return result.steps
    return result.steps_judged


def _columns(tensors: list[TensorResult]) -> dict[str, list[Any]]:
    """By column, since like values compress better side by side."""
    columns = {name: [getattr(tensor, name) for tensor in tensors] for name in _TENSOR_FIELDS}
    # As text, which keeps its digits: a cosine of 0.9996 is far from 1.
    columns["cosine"] = [None if t.cosine is None else f"{t.cosine:.6g}" for t in tensors]
    return columns


def _compact(value: Any) -> Any:
    """Three digits, which is what the page shows, and only what JSON can hold."""
    if isinstance(value, float):
        rounded = float(f"{value:.3g}")
        return rounded if math.isfinite(rounded) else json.dumps(rounded)
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, list | tuple):
        return [_compact(item) for item in value]
    if isinstance(value, dict | Record):
        return {key: _compact(item) for key, item in dict(value).items()}
    return value
