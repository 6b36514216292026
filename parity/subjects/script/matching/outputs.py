"""Puts the ranks' layer outputs together, over micro-batches and shards, as the reference's."""

import copy
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parity.core.arrays import is_float
from parity.core.pieces import Index, Joined, Piece, join, positions, selection
from parity.judge.constants import NEAR_LAYOUT
from parity.judge.floors import distance
from parity.subjects.script.lines import SUMMED, Tensor, index_from
from parity.subjects.script.matching.names import Names, Renaming, is_under, parent
from parity.subjects.script.matching.parts import Parts
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.rows import Block, Rows
from parity.subjects.script.matching.search import Cut
from parity.subjects.script.matching.tokens import Tokens
from parity.subjects.script.pool import OnlySummed
from parity.subjects.script.recording import Rank

_MOST_GUESSES = 256
Layout = list[np.ndarray]
"""For each axis of a rank's tensor, where each position lies in the reference's; -1 for nowhere."""


@dataclass(frozen=True)
class Output:
    joined: Joined
    guessed: bool
    """Some rank's part was placed by its values alone."""


class Layers:
    """One rank's layers, as the reference's."""

    def __init__(self, run: Rank, placement: Placement) -> None:
        self.run, wholes = run, placement.wholes
        own = [
            (shard, wholes[name], cut)
            for shard, cuts in placement.cuts.items()
            if shard.run is run and shard.paths
            for name, cut in cuts.items()
        ]
        renaming = Renaming(
            (ours, theirs)
            for shard, whole, _ in own
            for ours, theirs in zip(shard.names, whole.aliases, strict=False)
            if len(shard.names) == len(whole.aliases) or ours == theirs
        )
        ids = {name: key for key, name in wholes.names.layers.items()}
        self.layers: dict[int, tuple[int, bool]] = {}
        """The reference's layer, and whether this rank has a part of all its weights."""
        self.cuts: dict[int | None, dict[tuple[int, ...], int]] = defaultdict(dict)
        """By layer, or None for any: the positions that this rank has of an axis of some size."""
        trained = {whole.name for shard, whole, _ in own if shard.reached}
        for key, name in Names(run).layers.items():
            theirs = renaming.of_module(name)
            if (theirs := name if theirs is None and not name else theirs) not in ids:
                continue
            below = (w for w in wholes.values() if any(is_under(a, theirs) for a in w.aliases))
            needed = {each.name for each in below if each.trained}
            held = {
                w.name for s, w, _ in own if w.trained and any(is_under(n, name) for n in s.names)
            }
            self.layers[key] = ids[theirs], needed == held and needed <= trained
        for shard, whole, cut in own:
            for size, along in _cut_axes(shard.shape, whole.shape, cut):
                for layer in (None, *(ids.get(parent(each), -1) for each in whole.aliases)):
                    self.cuts[layer][along] = size

    def evaluating(self) -> "Layers":
        view = copy.copy(self)
        view.run = self.run.evaluating()
        return view


def _cut_axes(
    local: tuple[int, ...], whole: tuple[int, ...], cut: Cut
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The size of each axis that is cut, and where the rank's positions lie; -1 for padding."""
    if cut.flat or not cut.index or len(local) != len(whole):
        return
    local = local[::-1] if cut.transposed else local
    sources = cut.source or tuple(map(range, local))
    for ours, size, source, index in zip(local, whole, sources, cut.index, strict=True):
        if index != range(size):
            along = np.full(ours, -1)
            along[list(source)] = index
            yield size, tuple(along.tolist())


class Outputs:
    """Of one step."""

    def __init__(self, reference: Rank, ranks: Sequence[Layers], rows: Rows, step: int) -> None:
        self._rows, self._passes = rows, reference.steps[step].batches
        self._calls = Counter((t.batch, t.of, t.part) for t in reference.tensors("output", step))
        self._blocks = list(dict.fromkeys(rows.blocks.values()))
        self._lines: dict[tuple[int, str, int], list[tuple[Layers, Tensor, bool]]]
        self._lines = defaultdict(list)
        for rank in ranks:
            trained_on = rank.run.steps[step].batches
            lines = [each for each in rank.run.tensors("output", step) if each.batch in trained_on]
            calls = Counter((each.batch, each.of, each.part) for each in lines)
            parts = Parts(reference, rank.run, step)
            for line in (each for each in lines if each.of in rank.layers):
                layer, sure = rank.layers[line.of]
                part, is_known = parts.as_references(line, layer)
                if part is None:
                    continue
                expected = {self._calls[batch, layer, part] for batch in self._passes}
                sure &= is_known and calls[line.batch, line.of, line.part] in expected
                self._lines[layer, part, line.call].append((rank, line, sure))

    def like(self, wanted: Tensor, expected: np.ndarray) -> Output | None:
        """None if the ranks' tensors can't be made into all of it."""
        pieces, guessed, met = [], False, Counter[int]()
        lines = self._lines[wanted.of, wanted.part, wanted.call]
        if self._rows.tokens:
            return self._by_tokens(self._rows.tokens, wanted, expected)
        for rank, line, sure in lines:
            if line.summed != wanted.summed and not (wanted.summed and _is_whole_sums(line)):
                raise OnlySummed("the sides have summed other entries")
            met[rank.run.rank] += 1
            blocks = self._blocks_of(rank.run.rank, line.batch, met[rank.run.rank], wanted)
            if wanted.batch in self._rows.shapes:
                blocks = [each for each in blocks if not each[0] or wanted.batch in each[0].passes]
            found = blocks and self._piece(rank, line, blocks, wanted, expected, sure)
            if found:
                pieces.append(found[0])
                guessed |= found[1]
        joined = join(pieces) if pieces else Joined()
        if joined.first is None or joined.first.shape != expected.shape:
            if any(line.summed != wanted.summed for _, line, _ in lines):
                raise OnlySummed("single entries may show where a shard lies")
            return None
        return Output(joined, guessed)

    def _by_tokens(self, tokens: Tokens, wanted: Tensor, expected: np.ndarray) -> Output | None:
        """A side that decodes may return its cache after what the other returns alone."""
        alike = {"": ":0", ":0": ""}.get(wanted.part, wanted.part)
        parts = (self._lines[wanted.of, part, wanted.call] for part in (wanted.part, alike))
        lines = next(filter(None, parts), [])
        if any(line.summed != wanted.summed for _, line, _ in lines):
            raise OnlySummed("the sides have summed other entries")
        found = tokens.joined(wanted, expected, [(rank.run, line) for rank, line, _ in lines])
        return Output(found, guessed=False) if found else None

    def _blocks_of(
        self, rank: int, batch: int, number: int, wanted: Tensor
    ) -> list[tuple[Block | None, bool]]:
        """What a pass may have been given, and whether that is known."""
        if own := self._rows.blocks.get((rank, batch)):
            return [(own, True)] * (wanted.batch in self._rows.shapes)
        if len(self._rows.shapes) < len(self._passes):  # a pass on what the one before has made
            fed = [each for at, each in self._rows.blocks if at == rank and each < batch]
            theirs = [each for each in self._rows.shapes if each < wanted.batch]
            if fed and theirs:
                alike = batch - max(fed) == wanted.batch - max(theirs)
                follows = alike and wanted.batch not in self._rows.shapes
                return [(self._rows.blocks[rank, max(fed)], True)] * follows
        if not self._blocks:
            return [(None, len(self._passes) == 1 == number)]
        # A later stage of a pipeline: with one first stage, the passes come in the same order.
        feeders = {
            tuple(b for (r, _), b in self._rows.blocks.items() if r == first)
            for first, _ in self._rows.blocks
        }
        chain = next(iter(feeders)) if len(feeders) == 1 else ()
        known = chain[number - 1 : number] if wanted.batch in self._rows.shapes else ()
        return [(each, each in known) for each in dict.fromkeys([*known, *self._blocks])]

    def _piece(
        self,
        rank: Layers,
        line: Tensor,
        blocks: Sequence[tuple[Block | None, bool]],
        wanted: Tensor,
        expected: np.ndarray,
        sure: bool,
    ) -> tuple[Piece, bool] | None:
        shape, local = line.whole or line.shape, rank.run.read(line)
        own = index_from(line.index) or tuple(map(range, shape))
        if len(shape) != expected.ndim or tuple(map(len, own)) != local.shape or not local.size:
            return None
        if is_float(local) != is_float(expected):
            return None
        options = (
            (layout, sure and known and plain, _is_padded(block, shape))
            for block, known in blocks
            for layout, plain in self._layouts(rank, block, wanted, shape)
        )
        best: tuple[float, Piece] | None = None
        fallback = None
        for layout, known, padded in itertools.islice(options, _MOST_GUESSES):
            places = [each[list(along)] for each, along in zip(layout, own, strict=True)]
            kept = tuple(positions(np.flatnonzero(each >= 0)) for each in places)
            index = tuple(positions(each[each >= 0]) for each in places)
            array = np.asarray(local[selection(kept)], expected.dtype)
            if not array.size:
                continue
            if padded and not line.term:
                array, index = _padded_as(expected, array, index)
            everything = index == tuple(map(range, expected.shape))
            piece = Piece(
                rank.run.rank, array, None if everything else index, None, line.term, line.factor
            )
            part = expected[selection(index)]
            gap = distance(array, part).two / (distance(part).two or 1.0)
            if known and gap < NEAR_LAYOUT:
                return piece, False
            fallback = fallback or (piece if known else None)
            if gap < NEAR_LAYOUT and not line.term and (best is None or gap < best[0]):
                best = gap, piece
        if best:
            return best[1], True
        return (fallback, False) if fallback else None

    def _layouts(
        self, rank: Layers, block: Block | None, wanted: Tensor, shape: tuple[int, ...]
    ) -> Iterator[tuple[Layout, bool]]:
        """Each with whether it follows from what is known, and is no guess."""
        # A pass with no data of its own, as on generated samples, goes with the one before.
        batch = max((each for each in self._rows.shapes if each <= wanted.batch), default=0)
        whole = self._rows.shapes.get(batch, ())
        for fold, known in self._folds(block, batch, whole, shape, wanted.shape):
            axes = [
                [(fold[axis], True)]
                if axis in fold
                else list(_along(rank, block, whole, wanted, axis, size))
                for axis, size in enumerate(shape)
            ]
            for choice in itertools.product(*axes):
                yield [each for each, _ in choice], known and all(sure for _, sure in choice)

    def _folds(
        self,
        block: Block | None,
        batch: int,
        whole: tuple[int, ...],
        local: tuple[int, ...],
        shape: tuple[int, ...],
    ) -> Iterator[tuple[dict[int, np.ndarray], bool]]:
        """Where the rows lie: on an axis of their own, or flattened with what follows or leads."""
        if block is None:
            yield {}, True
            return
        rows = np.array([row[1] if row and row[0] == batch else -1 for row in block.rows])
        if len(whole) <= block.axis or (rows < 0).all():
            return
        size = whole[block.axis]
        if np.array_equal(rows, np.arange(size)):
            yield {}, block.columns is None or local != shape
            return
        fitting = [
            axis
            for axis, (ours, theirs) in enumerate(zip(local, shape, strict=True))
            if theirs % size == 0 and ours * size == theirs * len(rows)
        ]
        for axis in fitting:
            inner = np.arange(shape[axis] // size)
            known = len(fitting) == 1 or axis == block.axis
            ahead = np.where(rows[:, None] < 0, -1, rows[:, None] * len(inner) + inner)
            yield {axis: ahead.ravel()}, known
            if len(inner) > 1:
                yield {axis: np.where(rows < 0, -1, inner[:, None] * size + rows).ravel()}, False
        if math.prod(shape) > 1:  # such as positions; a lone number is rather a mean over the rows
            yield {}, False


def _is_whole_sums(line: Tensor) -> bool:
    return line.summed > 0 and (line.summed % SUMMED == 0 or line.index is not None)


def _in_sums(cuts: dict[tuple[int, ...], int], width: int) -> dict[tuple[int, ...], int]:
    """The cuts of an axis of that width, once its neighbours are summed."""
    found = {}
    for along in (each for each, size in cuts.items() if size == width):
        sums = tuple(at // SUMMED for at in along[::SUMMED])
        if along == tuple(at * SUMMED + n for at in sums for n in range(SUMMED))[: len(along)]:
            found[sums] = math.ceil(width / SUMMED)
        elif len(along) == width:
            raise OnlySummed("its entries are in another order")
    return found


def _is_padded(block: Block | None, shape: tuple[int, ...]) -> bool:
    """To another length than the reference's. What is for the next token has one position less."""
    return bool(block and block.width and shape[1:2] in ((block.width,), (block.width - 1,)))


def _padded_as(expected: np.ndarray, array: np.ndarray, index: Index) -> tuple[np.ndarray, Index]:
    """Rows that have less padding than the reference's get the rest of it from there."""
    if array.ndim < 2 or index[1] != range(array.shape[1]):
        return array, index
    index = (index[0], range(expected.shape[1]), *index[2:])
    longer = np.array(expected[selection(index)])
    longer[:, : array.shape[1]] = array
    return longer, index


def _along(
    rank: Layers, block: Block | None, whole: tuple[int, ...], wanted: Tensor, axis: int, size: int
) -> Iterator[tuple[np.ndarray, bool]]:
    """Which positions of an axis a rank has, if it has `size` of them."""
    length = wanted.shape[axis]
    is_short_alike = block and block.width and whole[1:2] == (length + block.width - size,)
    if axis == 1 and size != length and is_short_alike and _is_padded(block, (0, size)):
        yield np.where(np.arange(size) < length, np.arange(size), -1), False
    columns = block.columns if block and block.columns and whole[1:2] == (length,) else ()
    is_last, cuts = axis == len(wanted.shape) - 1, {n: rank.cuts[n] for n in (wanted.of, None)}
    if is_last and wanted.summed:
        cuts = {layer: _in_sums(each, wanted.summed) for layer, each in cuts.items()}
    by_weight = [
        (along, layer is not None and is_last)
        for layer, known in cuts.items()
        for along, of in known.items()
        if of == length and len(along) == size
    ]
    if size == length:
        yield np.arange(size), not any(sure for _, sure in by_weight)
    options = [(columns, True)] * (len(columns) == size) + by_weight
    if size < length:
        starts = {*range(0, length - size + 1, size), *range(length - size, -1, -size)}
        options += [(tuple(range(at, at + size)), False) for at in sorted(starts)]
    met = set()
    for along, sure in options:
        if along not in met:
            met.add(along)
            yield np.array(along), sure
