"""Makes one batch of a `DataLoader`, in whichever process does that: its own, or a fed one."""

import copy
import json
import pickle
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from parity.subjects.script.probe.torch.feeding import values
from parity.subjects.script.probe.torch.feeding.draws import Draws
from parity.subjects.script.probe.torch.feeding.generators_private import (
    global_states,
    set_global_states,
)
from parity.subjects.script.sources import Batch, Level, Part


@dataclass
class Request:
    """What goes to the fetcher in place of the sampler's indices."""

    indices: Any
    keeps_pickles: bool = False
    level: Level = "indices"
    fed: list[tuple[Part, Batch, bytes]] = field(default_factory=list)
    """Each with its batch as the candidate has recorded it, and the pickles of that."""


@dataclass
class Report:
    """What comes back beside the batch."""

    batch: Batch
    pickles: bytes = b""
    apart: list[tuple[str, int]] = field(default_factory=list)
    """The stages that did not give what a rank's did."""
    misfit: str = ""


@dataclass
class Fetch:
    read: Callable[[Any], Any]
    """From indices to samples."""
    collate: Callable[[Any], Any]
    draws: Draws
    by_sample: bool
    """False if the data set gives whole batches."""

    def run(self, request: Request) -> tuple[Any, Report]:
        report = Report(Batch(0, 0, as_numbers(request.indices), 0, 0))
        report.batch.is_one_index = not _is_a_list(request.indices)
        data = self._fed(request, report) if request.fed else self._own(request, report)
        return data, report

    def _own(self, request: Request, report: Report) -> Any:
        batch = report.batch
        samples = self._stage("samples", batch, self.read, request.indices)
        before, rows = values.pickled(samples), self._count(samples)
        data = self._stage("collated", batch, self.collate, samples)
        after = values.pickled(data)
        batch.rows = rows or values.rows_in(data)
        batch.samples, batch.collated = zlib.crc32(before), zlib.crc32(after)
        if request.keeps_pickles and before and after:
            report.pickles = pickle.dumps((before, after))
        return data

    def _stage(self, name: str, batch: Batch, run: Callable[[Any], Any], given: Any) -> Any:
        before = global_states()
        with self.draws.in_a_loader() as generators:
            result = run(given)
        if changed := {k: before[k] for k, v in global_states().items() if before.get(k, v) != v}:
            batch.states[name] = json.dumps(changed)
        if False in generators and name not in batch.own_generator:
            batch.own_generator.append(name)
        return result

    def _fed(self, request: Request, report: Report) -> Any:
        """The script's own data set and collation do all that the level leaves to them."""

        def again(name: str, run: Callable[[Any], Any], given: Any) -> Any:
            set_global_states(json.loads(theirs.states.get(name, "{}")))
            result = self._stage(name, report.batch, run, given)
            if zlib.crc32(values.pickled(result)) != getattr(theirs, name):
                report.apart.append((name, part.rank))
            return result

        all_samples: list[Any] = []
        alone: list[values.Rows] = []
        draws = any("collated" in (*b.states, *b.own_generator) for _, b, _ in request.fed)
        for part, theirs, pickles in request.fed:
            rows = slice(part.start, part.stop)
            if request.level == "indices":
                indices: Any = theirs.indices
                samples = again(
                    "samples", self.read, indices[0] if theirs.is_one_index else indices
                )
            else:
                samples = pickle.loads(pickle.loads(pickles)[0])
            is_list = bool(self._count(samples))
            all_samples += samples[rows] if is_list else []
            if request.level == "batches":
                alone.append((pickle.loads(pickle.loads(pickles)[1]), rows))
            elif draws or not is_list:  # other rows beside them would change what is drawn
                alone.append((again("collated", self.collate, copy.deepcopy(samples)), rows))
            report.batch.rows += part.stop - part.start
        with self.draws.in_a_loader():
            whole = self.collate(all_samples) if all_samples else None
        try:
            if whole is None:
                return values.joined(alone)
            return values.laid_over(whole, alone) if alone else whole
        except (RuntimeError, LookupError) as error:
            report.misfit = f"the loader's batches, which can't be put together ({error})"
            return alone[0][0] if whole is None else whole

    def _count(self, samples: Any) -> int:
        return len(samples) if self.by_sample and isinstance(samples, list) else 0


def as_numbers(indices: Any) -> list[int] | None:
    """None for any other kind of key."""
    try:
        return [each.__index__() for each in (indices if _is_a_list(indices) else [indices])]
    except (AttributeError, TypeError):
        return None


def _is_a_list(indices: Any) -> bool:
    return isinstance(indices, list) or bool(getattr(indices, "ndim", 0))
