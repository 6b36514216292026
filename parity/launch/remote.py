"""A side that lives in other processes, such as one per rank."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from parity.core.arrays import checksum
from parity.core.holdings import CollectiveLog, Holding
from parity.core.keys import Key
from parity.core.pieces import Piece, Value
from parity.core.sides import Batch, Observation, Remarks
from parity.processes.worker import Worker, answers

Digest = tuple[Key, tuple[int, ...], str, int]
"""Stands for an array, so that replicas which agree are sent once."""
Outline = dict[Key, list[tuple[Piece, Digest | None]]]
"""One rank's pieces, without their arrays."""

_side: list[object] = []
"""In the other processes, as is the next."""
_unsent: dict[Digest, np.ndarray] = {}


class Remote:
    """Calls each method on every process's side, and puts the answers together.

    `build(*args)` runs in each process. With one process, this can also stand for a reference.
    """

    def __init__(
        self, workers: Sequence[Worker], build: Callable[..., object], *args: object
    ) -> None:
        self._workers = workers
        everywhere(workers, _build, build, args)

    def each(self, method: str, *args: object) -> list[Any]:
        """Every process's answer."""
        return everywhere(self._workers, _call, method, args, True)

    def first(self, method: str, *args: object) -> Any:
        """The first process's answer. The others take part, but send nothing."""
        for rank, worker in enumerate(self._workers):
            worker.submit(_call, method, args, rank == 0)
        return answers(self._workers)[0]

    def state(self) -> Mapping[Key, Value]:
        return self._pieces("state").trace

    def observe(self, batch: Batch) -> Observation[Value]:
        return self._pieces("observe", batch)

    def step(self, batch: Batch) -> Mapping[Key, Value]:
        return self._pieces("step", batch).trace

    def holdings(self) -> list[Holding] | None:
        first, *others = self.each("holdings")
        if first is None:
            return None
        shapes: dict[Key, list[tuple[int, ...]]] = {}
        for holdings in [first, *others]:
            for held in holdings:
                shapes.setdefault(held.key, []).extend(held.local_shapes)
        return [replace(held, local_shapes=shapes[held.key]) for held in first]

    def output_changes(self, batch: Batch, weight: Key, rank: int, training: bool) -> bool:
        return any(self.each("output_changes", batch, weight, rank, training))

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        return self.first("collectives", batch)

    def remarks(self) -> Remarks:
        return self.first("remarks")

    def save(self, folder: Path) -> None:
        self.first("save", folder)

    def restore(self, folder: Path) -> None:
        self.first("restore", folder)

    def _pieces(self, method: str, *args: object) -> Observation[Value]:
        for rank, worker in enumerate(self._workers):
            worker.submit(_outline, rank, method, args)
        outlines: Sequence[Outline]
        outlines, left_out = zip(*answers(self._workers), strict=True)
        sender: dict[Digest, int] = {}
        for rank, outline in enumerate(outlines):
            for _, digest in (each for pieces in outline.values() for each in pieces):
                if digest:
                    sender.setdefault(digest, rank)
        for rank, worker in enumerate(self._workers):
            worker.submit(_send, [digest for digest, each in sender.items() if each == rank])
        arrays = {
            digest: array for sent in answers(self._workers) for digest, array in sent.items()
        }
        trace = {
            key: [
                replace(piece, array=arrays.get(digest))
                for rank, outline in enumerate(outlines)
                for piece, digest in outline.get(key, [(Piece(rank, None), None)])
            ]
            for key in dict.fromkeys(key for outline in outlines for key in outline)
        }
        return Observation(trace, left_out={k: why for each in left_out for k, why in each.items()})


def everywhere(
    workers: Sequence[Worker], function: Callable[..., object], *args: object
) -> list[Any]:
    for worker in workers:
        worker.submit(function, *args)
    return answers(workers)


def forget() -> None:
    _side.clear()
    _unsent.clear()


def _build(build: Callable[..., object], args: tuple[object, ...]) -> None:
    _side[:] = [build(*args)]


def _call(method: str, args: tuple[object, ...], send: bool) -> Any:
    answer = getattr(_side[0], method)(*args)
    return answer if send else None


def _outline(rank: int, method: str, args: tuple[object, ...]) -> tuple[Outline, Mapping[Key, str]]:
    answer = _call(method, args, True)
    seen = answer if isinstance(answer, Observation) else Observation(answer)
    outline: Outline = {}
    for key, value in seen.trace.items():
        outline[key] = []
        for piece in value if isinstance(value, list) else [Piece(rank, value)]:
            digest = None
            if (array := piece.array) is not None:
                _unsent[digest := (key, array.shape, str(array.dtype), checksum(array))] = array
            outline[key].append((replace(piece, array=None), digest))
    return outline, seen.left_out


def _send(wanted: Sequence[Digest]) -> dict[Digest, np.ndarray]:
    arrays = {digest: _unsent[digest] for digest in wanted}
    _unsent.clear()
    return arrays
