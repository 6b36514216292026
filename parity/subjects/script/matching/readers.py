"""The ranks of one run, and which of them have data of their own."""

import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

from parity.core.arrays import checksum
from parity.core.errors import UsageError
from parity.subjects.script.encoding import decoded
from parity.subjects.script.lines import Tensor
from parity.subjects.script.matching.rows import inputs_by_pass
from parity.subjects.script.recording import Rank
from parity.subjects.script.sources import SUMMARY, Epoch, Sources

NEARLY_ALL = 0.7
"""Of a data set. One of two ranks gets up to two thirds of a small one."""


def sources_of(run: Rank) -> Sources | None:
    """None for a Keras script, and for a recording of format 1."""
    if (line := run.find("sources", 0, SUMMARY)) is None:
        return None
    try:
        return decoded(Sources, json.loads(run.read_bytes(line)))
    except ValueError:
        raise UsageError(f"{run.path}: what it says of its data is damaged") from None


class Reader:
    """One rank, with what it has read."""

    def __init__(self, run: Rank) -> None:
        found = sources_of(run)
        self.run, self.rank = run, run.rank
        self.is_known, self.sources = found is not None, found or Sources()

    def passes(self, step: int) -> dict[int, list[Tensor]]:
        """Those that are given data."""
        return {batch: each for batch, each in inputs_by_pass(self.run, step).items() if each}

    def rows(self, step: int) -> list[int]:
        return [each[0].shape[0] for each in self.passes(step).values()]

    @cached_property
    def is_a_later_stage(self) -> bool:
        return any(line.tracked for lines in self.passes(1).values() for line in lines)

    @cached_property
    def inputs(self) -> tuple[tuple[int, ...], ...]:
        """Checksums, step by step."""
        steps = (self.passes(step).values() for step in self.run.steps)
        return tuple(tuple(checksum(self.run.read(t)) for ts in step for t in ts) for step in steps)

    @cached_property
    def loaders(self) -> list[list[tuple[int, Epoch]]]:
        """For each data set that it trains on, all the epochs over it, with their numbers."""
        epochs = list(enumerate(self.sources.epochs))
        names = dict.fromkeys(each.data_set for _, each in epochs if each.trained)
        return [[(at, each) for at, each in epochs if each.data_set == name] for name in names]

    def trained_epochs(self, loader: int) -> list[tuple[int, Epoch]]:
        return [(at, each) for at, each in self.loaders[loader] if each.trained]

    @cached_property
    def loaded(self) -> Hashable:
        epochs = (each for each in self.sources.epochs if each.trained)
        return tuple((str(b.indices), b.samples) for each in epochs for b in each.batches)

    @cached_property
    def drawn(self) -> Hashable:
        return tuple(tuple(each.mark for each in draws) for draws in self.sources.draws.values())


class Side:
    def __init__(self, runs: Sequence[Rank]) -> None:
        self.readers = [Reader(each) for each in runs]
        self.is_known = all(each.is_known for each in self.readers)

    @cached_property
    def first_stage(self) -> list[Reader]:
        """Those whose model is given the data itself. A compiled step shows no inputs at all."""
        fed = [each for each in self.readers if any(each.inputs)]
        return [each for each in fed if not each.is_a_later_stage] or fed or self.readers

    @cached_property
    def data_ranks(self) -> list[Reader]:
        """One for each part of the global batch."""
        found: list[Reader] = []
        for each in self.first_stage:
            if not any(self._have_one_part(each, other) for other in found):
                found.append(each)
        return found

    def part_of(self, reader: Reader) -> int:
        own = (at for at, each in enumerate(self.data_ranks) if self._have_one_part(reader, each))
        return next(own, 0)

    @cached_property
    def loading(self) -> list[Reader]:
        """A rank may load for others too."""
        return [each for each in self.data_ranks if each.loaders]

    def _have_one_part(self, a: Reader, b: Reader) -> bool:
        """Also if they go on to take different pieces of it, as under context parallelism."""
        if any(a.inputs) and a.inputs == b.inputs:
            return True
        if a.loaded or b.loaded:
            return a.loaded == b.loaded
        # If all ranks draw alike, something else must set their data apart.
        return a.drawn == b.drawn and len({each.drawn for each in self.first_stage}) > 1

    def rows_read(self, steps: Sequence[int] = ()) -> Iterator[tuple[int, bytes]]:
        """Each row of the model's first input, with its rank, in these steps or else in all."""
        for step in steps or self.readers[0].run.steps:
            for reader in (each for each in self.data_ranks if step in each.run.steps):
                for lines in reader.passes(step).values():
                    yield from ((reader.rank, row.tobytes()) for row in reader.run.read(lines[0]))

    def rounds(self) -> list[tuple[list[int], int]]:
        """The steps of each round of its rows, and their number. Empty if it samples instead."""
        found: list[tuple[list[int], set[bytes]]] = [([], set())]
        for step in self.readers[0].run.steps:
            read = [row for _, row in self.rows_read([step])]
            if len(own := set(read)) < len(read):
                return []
            if own & found[-1][1]:
                found.append(([], set()))
            found[-1][0].append(step)
            found[-1][1].update(own)
        is_dealt = all(rows <= found[0][1] for _, rows in found)
        return [(steps, len(rows)) for steps, rows in found] if is_dealt else []


def shared_rows(reference: Side, candidate: Side) -> list[set[int]]:
    """The ranks of each row that several have, within as many rows as the reference reads once."""
    found = []
    for steps, size in reference.rounds():
        holders = defaultdict(set)
        for rank, row in itertools.islice(candidate.rows_read(steps), size):
            holders[row].add(rank)
        found += [each for each in holders.values() if len(each) > 1]
        if sum(1 for _ in candidate.rows_read(steps)) != size:
            break  # the candidate's next round begins at another step
    return found
