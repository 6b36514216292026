"""A side that lives in other processes, such as one per rank."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from parity.judge.placement import CollectiveLog, Held
from parity.running.sides import Batch, Observation, State
from parity.trace import Key, Trace, checksum
from parity.workers.process import Worker, answers

_here: dict[str, Any] = {}
"""In the other processes: the side, and its last trace."""


class Remote:
    """Calls each method on every process's side, and joins the answers.

    `build(*args)` runs in each process. With one process, this can also stand for a reference.
    """

    def __init__(self, workers: Sequence[Worker], build: Callable[..., Any], *args: Any) -> None:
        self._workers = workers
        everywhere(workers, _build, build, args)

    def close(self) -> None:
        everywhere(self._workers, forget)

    def each(self, method: str, *args: Any) -> list[Any]:
        """Every process's answer."""
        return everywhere(self._workers, _call, method, args, True)

    def first(self, method: str, *args: Any) -> Any:
        """The first process's answer. The others take part, but send nothing."""
        for rank, worker in enumerate(self._workers):
            worker.submit(_call, method, args, rank == 0)
        return answers(self._workers)[0]

    def traced(self, method: str, *args: Any) -> Any:
        """The first's `Trace` or `Observation`, with each rank's copy of what differs."""
        for rank, worker in enumerate(self._workers):
            worker.submit(_call_and_digest, method, args, rank == 0)
        (answer, digests), *others = answers(self._workers)
        keys = dict.fromkeys(key for each in [digests, *(d for _, d in others)] for key in each)
        differ = [
            key for key in keys if any(each.get(key) != digests.get(key) for _, each in others)
        ]
        trace = _trace_of(answer)
        rest = everywhere(self._workers[1:], _pick, differ)
        for key in differ:
            copies = [trace.get(key), *(each[key] for each in rest)]
            whole = [each for each in copies if isinstance(each, np.ndarray)]
            trace[key] = whole if len(whole) == len(copies) else None
        return answer

    def state(self) -> State:
        return self.first("state")

    def observe(self, batch: Batch) -> Observation:
        return self.traced("observe", batch)

    def step(self, batch: Batch) -> Trace:
        return self.traced("step", batch)

    def holdings(self) -> list[Held] | None:
        first, *others = self.each("holdings")
        if first is None:
            return None
        shapes: dict[str, list[tuple[int, ...]]] = {}
        for holdings in [first, *others]:
            for held in holdings:
                shapes.setdefault(held.name, []).extend(held.local_shapes)
        return [replace(held, local_shapes=shapes[held.name]) for held in first]

    def output_changes(self, batch: Batch, weight: str, rank: int, training: bool) -> bool:
        return any(self.each("output_changes", batch, weight, rank, training))

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        return self.first("collectives", batch)

    def remarks(self) -> tuple[list[str], list[str]]:
        return self.first("remarks")

    def copies(self) -> dict[str, list[np.ndarray]]:
        joined: dict[str, list[np.ndarray]] = {}
        for copies in self.each("copies"):
            for name, arrays in copies.items():
                joined.setdefault(name, []).extend(arrays)
        return joined

    def save(self, folder: Path) -> None:
        self.first("save", folder)

    def restore(self, folder: Path) -> None:
        self.first("restore", folder)


def everywhere(workers: Sequence[Worker], function: Callable[..., Any], *args: Any) -> list[Any]:
    for worker in workers:
        worker.submit(function, *args)
    return answers(workers)


def _build(build: Callable[..., Any], args: tuple[Any, ...]) -> None:
    _here["side"] = build(*args)


def forget() -> None:
    _here.clear()


def _call(method: str, args: tuple[Any, ...], send: bool) -> Any:
    answer = getattr(_here["side"], method)(*args)
    return answer if send else None


def _call_and_digest(method: str, args: tuple[Any, ...], send: bool) -> tuple[Any, dict[Key, Any]]:
    answer = _call(method, args, True)
    trace = _trace_of(answer)
    if not send:
        _here["trace"] = trace
    digests = {
        key: (value.shape, str(value.dtype), checksum(value))
        for key, value in trace.items()
        if isinstance(value, np.ndarray)
    }
    return answer if send else None, digests


def _pick(keys: Sequence[Key]) -> Trace:
    trace = _here.pop("trace")
    return {key: trace.get(key) for key in keys}


def _trace_of(answer: Observation | Trace) -> Trace:
    return answer.trace if isinstance(answer, Observation) else answer
