"""This rank's `Sources` until they are written, and what the candidate's ranks have written."""

import itertools
import json
from functools import cached_property
from pathlib import Path

from parity.frameworks.torch import ranks
from parity.subjects.script.encoding import decoded, encoded
from parity.subjects.script.lines import Tensor
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.process import Process
from parity.subjects.script.recording import Rank, Writer, index_path
from parity.subjects.script.site.sitecustomize import launched_as
from parity.subjects.script.sources import SUMMARY, Feed, Sources


class Ledger:
    def __init__(self, process: Process) -> None:
        self._process, self.sources = process, Sources()
        self._kept: dict[int, bytes] = {}
        self._numbers = itertools.count(SUMMARY + 1)
        self._candidate: dict[int, tuple[Rank, Sources]] = {}

    @property
    def orders(self) -> Orders:
        return self._process.orders

    @property
    def step(self) -> int:
        return self._process.steps_done + 1

    def keep(self, data: bytes) -> int:
        """Returns the number of its line. Only the candidate's data is ever fed."""
        if self.orders.reference:
            return 0
        self._kept[number := next(self._numbers)] = data
        return number

    def forget(self, number: int) -> None:
        self._kept.pop(number, None)

    def misfit(self, text: str) -> None:
        if text not in self.sources.misfits:
            self.sources.misfits.append(text)

    def write(self, writer: Writer) -> None:
        self.sources.is_fed = bool(self.orders.fed)
        summary = encoded(self.sources).encode()
        for number, data in {SUMMARY: summary, **self._kept}.items():
            writer.add_bytes(Tensor(kind="sources", step=0, of=number), data)

    @property
    def feed(self) -> Feed | None:
        if not self.orders.fed:
            return None
        rank = (ranks.process() or launched_as() or (0,))[0]
        return self._feeds[rank % len(self._feeds)]

    @cached_property
    def _feeds(self) -> list[Feed]:
        return decoded(list[Feed], json.loads(Path(self.orders.fed).read_text()))

    def recording_of(self, rank: int) -> Rank:
        return self._of_candidate(rank)[0]

    def sources_of(self, rank: int) -> Sources:
        return self._of_candidate(rank)[1]

    def kept_by(self, rank: int, number: int) -> bytes:
        return _read(self.recording_of(rank), number)

    def _of_candidate(self, rank: int) -> tuple[Rank, Sources]:
        if rank not in self._candidate:
            run = Rank(index_path(Path(self._feeds[0].recording), rank))
            known = run.find("sources", 0, SUMMARY)
            sources = decoded(Sources, json.loads(_read(run, SUMMARY))) if known else Sources()
            self._candidate[rank] = run, sources
        return self._candidate[rank]


def _read(run: Rank, number: int) -> bytes:
    line = run.find("sources", 0, number)
    assert line is not None
    return run.read_bytes(line)
