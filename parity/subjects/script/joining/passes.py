"""One step's forward passes on all the reference's ranks, as those of a single process.

Each data rank's become further passes. Those with the same inputs, along a model axis, are one.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.core.arrays import checksum
from parity.core.pieces import Index, Piece, join
from parity.subjects.script.joining.layout import Layout
from parity.subjects.script.joining.variables import is_replica
from parity.subjects.script.lines import Place, Tensor, index_from
from parity.subjects.script.matching.names import parent
from parity.subjects.script.recording import Rank

Own = tuple[Rank, Tensor]
Origin = tuple[int, Tensor, Index | None]
"""A rank, its line, and where that lies in the joined tensor."""


class Passes:
    def __init__(self, layout: Layout, ranks: Sequence[Rank], step: int) -> None:
        self._layout, self._ranks, self._step = layout, ranks, step
        self.numbers: dict[tuple[int, int], int] = {}
        """By a rank and its own number. A pass that can't be told from others has none."""
        self.unjoined: set[int] = set()
        """The layers with an output that `outputs` has left out."""
        first, *later = layout.stages
        known: dict[Hashable, int] = {}
        for rank in first:
            for batch, mark in self._marks(ranks[rank]):
                self.numbers[rank, batch] = known.setdefault(mark, len(known) + 1)
        # On a mesh, each stage has its ranks in the same order, and each rank its micro-batches.
        for stage in (each for each in later if len(each) == len(first)):
            for rank, feeder in zip(stage, first, strict=True):
                ours, theirs = (ranks[each].steps[step].batches for each in (rank, feeder))
                for batch, its in (
                    zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()
                ):
                    self.numbers[rank, batch] = self.numbers[feeder, its]
        self._weights = {
            (model, parent(path)): each
            for each in reversed(layout.spreads)
            for model, path in each.variable.names
            if len(each.shape) == 2
        }

    def place_of(self, rank: int, place: Place) -> Place | None:
        layer, part, batch, call = place
        number = self.numbers.get((rank, batch))
        return None if number is None else (self._layout.layers[rank, layer], part, number, call)

    def inputs(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        """A later stage is given no data."""
        first = [self._ranks[rank] for rank in self._layout.stages[0]]
        lines = [(run, line) for run in first for line in run.tensors("input", self._step)]
        for (run, line), *_ in self._by_place(lines).values():
            yield self._moved(run, line), run.read(line)

    def outputs(self, is_strict: bool) -> Iterator[tuple[Tensor, np.ndarray, list[Origin]]]:
        """Those whose layout is known. Unless `is_strict`, what is not cut is a replica."""
        lines = [(run, line) for run in self._ranks for line in run.tensors("output", self._step)]
        for found in self._by_place(lines).values():
            if len({self._layout.stage_of(run.rank) for run, _ in found}) > 1:
                # Each stage returns something under the model's name, and the last one its output.
                is_root = not found[0][0].layers[found[0][1].of][0][1]
                found = [own for own in found if is_root and own[0].tensors("loss", self._step)]
            if found and (
                whole := _declared(found) or self._columns(found) or _same(found, is_strict)
            ):
                yield self._moved(*found[0]), *whole
            elif found:
                self.unjoined.add(self._moved(*found[0]).of)

    def _marks(self, run: Rank) -> Iterator[tuple[int, Hashable]]:
        """A pass with no data of its own, as on generated samples, goes with the one before."""
        inputs = run.tensors("input", self._step)
        numbers = {each.batch for each in (*inputs, *run.tensors("output", self._step))}
        content: Hashable = ()
        met = Counter[Hashable]()
        for batch in sorted(numbers.union(run.steps[self._step].batches)):
            own = tuple(checksum(run.read(each)) for each in inputs if each.batch == batch)
            met[content := own or content] += 1
            yield batch, (content, met[content])

    def _by_place(self, lines: Sequence[Own]) -> dict[Place, list[Own]]:
        """In the order of the passes, and in each in the order of the run."""
        found = defaultdict(list)
        for run, line in sorted(lines, key=lambda own: self._layout.stage_of(own[0].rank)):
            if place := self.place_of(run.rank, line.place):
                found[place].append((run, line))
        return dict(sorted(found.items(), key=lambda item: item[0][2]))

    def _moved(self, run: Rank, line: Tensor) -> Tensor:
        layer, batch = self._layout.layers[run.rank, line.of], self.numbers[run.rank, line.batch]
        return replace(line, of=layer, batch=batch, whole=None, index=None, term=(), factor=1.0)

    def _columns(self, found: Sequence[Own]) -> tuple[np.ndarray, list[Origin]] | None:
        """Where the ranks' last axes add up to the rows of the layer's weight, which is cut."""
        layer = self._layout.layer_lines[self._layout.layers[found[0][0].rank, found[0][1].of]]
        if not (weight := self._weights.get(layer.names[0])) or not found[0][1].shape:
            return None
        cuts = {holder.run.rank: (number, holder.cut) for number, holder in weight.holders()}
        widths = {cuts.get(run.rank): line.shape[-1] for run, line in found}
        if len(widths) < 2 or sum(widths.values()) != weight.shape[0]:
            return None
        starts = dict(zip(widths, np.cumsum([0, *widths.values()]).tolist(), strict=False))
        origins: list[Origin] = []
        for run, line in found:
            start = starts[cuts.get(run.rank)]
            index = (*map(range, line.shape[:-1]), range(start, start + line.shape[-1]))
            origins.append((run.rank, line, index))
        pieces = [
            Piece(r, own[0].read(own[1]), at)
            for (r, _, at), own in zip(origins, found, strict=True)
        ]
        return None if (whole := join(pieces).first) is None else (whole, origins)


def _declared(found: Sequence[Own]) -> tuple[np.ndarray, list[Origin]] | None:
    if not found[0][1].whole:
        return None
    pieces = [
        Piece(run.rank, run.read(line), index_from(line.index), None, line.term, line.factor)
        for run, line in found
    ]
    if (whole := join(pieces).first) is None or whole.shape != found[0][1].whole:
        return None
    return whole, [(run.rank, t, index_from(t.index)) for run, t in found if not t.term]


def _same(found: Sequence[Own], is_strict: bool) -> tuple[np.ndarray, list[Origin]] | None:
    arrays = (run.read(line) for run, line in found)
    first = next(arrays)
    if found[0][1].term or (is_strict and not all(is_replica(first, each) for each in arrays)):
        return None
    return first, [(run.rank, line, None) for run, line in found]
