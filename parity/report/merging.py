"""Joins the results of several runs."""

from collections.abc import Sequence
from typing import Any

from parity.core.records import STATUSES
from parity.core.results import Result, Results
from parity.report.overview import most_used


def merge(runs: Sequence[Results]) -> Results:
    """Keeps the worse of two results with one id; of two equals, the one closer to its limit."""
    jobs: dict[str, Result] = {}
    for run in runs:
        for result in run.results:
            jobs[result.id] = min(jobs.get(result.id, result), result, key=_soundness)
    environment = _combine([run.environment for run in runs])
    if isinstance(environment.get("date"), list):
        environment["date"] = max(environment["date"], key=str)
    merged = Results(
        partial=any(run.partial for run in runs),
        environment=environment,
        problems=list(dict.fromkeys(problem for run in runs for problem in run.problems)),
        left_out=sorted({each for run in runs for each in run.left_out} - jobs.keys()),
        results=list(jobs.values()),
    )
    return merged.model_copy(update=_combine([run.model_extra or {} for run in runs]))


def _soundness(result: Result) -> tuple[int, float]:
    return STATUSES.index(result.status), -most_used(result)


def _combine(mappings: list[dict[str, Any]]) -> dict[str, Any]:
    """Where the runs disagree on a value, it becomes the list of their values."""
    combined: dict[str, Any] = {}
    for key in dict.fromkeys(key for mapping in mappings for key in mapping):
        values = [mapping[key] for mapping in mappings if mapping.get(key) is not None] or [None]
        if all(value == values[0] for value in values):
            combined[key] = values[0]
        elif all(isinstance(value, dict) for value in values):
            combined[key] = _combine(values)
        else:
            flat = [item for v in values for item in (v if isinstance(v, list) else [v])]
            combined[key] = [item for i, item in enumerate(flat) if item not in flat[:i]]
    return combined
