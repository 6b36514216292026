"""Which of the candidate's batches and draws each of the reference's is to be made of."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from parity.subjects.script.matching.readers import Reader, Side
from parity.subjects.script.sources import Draw, FedDraws, FedEpoch, FedLoader, Feed, Level, Part

Round = list[Part]
"""What all data ranks have at one time, in their order."""
RowOrders = dict[int, list[int]]
"""By step: where each row that the reference reads by itself stands in the rounds."""


class Plan:
    def __init__(
        self, reference: Side, candidate: Side, level: Level, orders: RowOrders, lender: int
    ) -> None:
        """`lender` is the data rank whose draws are fed where those of all can't be."""
        self._reference, self._candidate, self._level = reference, candidate, level
        self._orders, self._lender = orders, lender
        self.one_of_several: list[str] = []
        """The places at which the ranks draw different numbers that are not for their rows."""
        self.unfed: list[str] = []
        """The places whose draws have no counterpart."""
        self.alike: list[str] = []
        """The places at which all ranks draw the same numbers for different rows."""
        self.draws_differ = False
        """Whether any draw that is fed is not the reference's own already."""
        self.feeds = [self._feed(each) for each in reference.readers]

    def _feed(self, own: Reader) -> Feed:
        folder = self._candidate.readers[0].run.path.parent.resolve()
        feed, theirs = Feed(str(folder), self._level), self._candidate.loading
        if self._level == "inputs":
            feed.passes = {str(step): self._passes(own, step) for step in own.run.steps}
        elif theirs and all(len(each.loaders) == len(own.loaders) for each in theirs):
            for number, epochs in enumerate(own.loaders):
                feed.loaders[epochs[0][1].data_set] = self._loader(own, number)
        for place, other in _paired(own, self._candidate.data_ranks[0]):
            if fed := other and self._draws(own, place, other):
                feed.draws[place] = fed
            elif _in_step(own.sources.draws[place], 2):
                self.unfed.append(in_words(place))
        return feed

    def _shares(self, own: Reader, rounds: Sequence[Round], ratio: Fraction) -> list[list[Part]]:
        """This rank's part of each of the reference's turns, which take `ratio` rounds each."""
        ranks, found = len(self._reference.data_ranks), []
        for at in range(0, len(rounds), ratio.numerator):
            parts = list(itertools.chain(*rounds[at : at + ratio.numerator]))
            found += _cut(parts, ratio.denominator * ranks)[self._reference.part_of(own) :: ranks]
        return [each for each in found if each]

    def _passes(self, own: Reader, step: int) -> list[list[Part]]:
        ranks = self._candidate.data_ranks
        if not own.passes(step) or any(step not in each.run.steps for each in ranks):
            return []
        parts = [
            [Part(r.rank, batch, 0, ts[0].shape[0]) for batch, ts in r.passes(step).items()]
            for r in ranks
        ]
        ratio = Fraction(len(parts[0]), len(own.passes(step)))
        unfed: list[list[Part]] = [[]] * (min(own.passes(step)) - 1)  # such as a dry run
        return unfed + self._shares(own, _rounds(parts), ratio)

    def _loader(self, own: Reader, number: int) -> FedLoader:
        ranks, ours = self._candidate.loading, [each for _, each in own.loaders[number]]
        ratio = _batches_for_one(own, ranks[0], number)
        epochs: list[FedEpoch | None] = [None] * [each.trained for each in ours].index(True)
        trained = zip(*(each.trained_epochs(number) for each in ranks), strict=False)
        theirs = (each for _, each in ranks[0].loaders[number])
        for epoch in itertools.dropwhile(lambda each: not each.trained, theirs):
            if not epoch.trained or (of_ranks := next(trained, None)) is None:
                epochs.append(None)
                continue
            parts = [
                [Part(reader.rank, n, 0, batch.rows, at) for n, batch in enumerate(each.batches)]
                for reader, (at, each) in zip(ranks, of_ranks, strict=True)
            ]
            epochs.append(FedEpoch(self._shares(own, _rounds(parts), ratio), epoch.ended))
        lengths = [each.trained_epochs(number)[0][1].length for each in (own, ranks[0])]
        return FedLoader(epochs, lengths[0], lengths[1] and math.ceil(lengths[1] / ratio))

    def _draws(self, own: Reader, place: str, other: str) -> FedDraws | None:
        ranks = [each for each in self._candidate.data_ranks if other in each.sources.draws]
        ours, theirs = own.sources.draws[place], [each.sources.draws[other] for each in ranks]
        by_rank = dict(zip((each.rank for each in ranks), theirs, strict=True))
        is_steady = bool(_in_step(ours, 2) and _in_step(theirs[0], 2))
        counts = [_in_step(each, 2) if is_steady else len(each) for each in (ours, theirs[0])]
        differ = len({tuple(each.mark for each in draws) for draws in theirs}) > 1
        parts = [
            [Part(reader.rank, n, 0, (each.shape or [1])[0]) for n, each in enumerate(draws)]
            for reader, draws in zip(ranks, theirs, strict=True)
        ]
        passes = [len(each.run.steps[max(each.run.steps)].batches) or 1 for each in (own, ranks[0])]
        each_pass = max(1, counts[1] // passes[1])
        ratio = Fraction(counts[1], counts[0])
        is_by_rows = _is_by_rows(place, theirs[0][0], ranks[0], loosely=differ and is_steady)
        if is_by_rows and len(ranks) < len(self._candidate.data_ranks):
            return None
        if is_by_rows:
            # Where a pass draws twice at one place, each of the two is for something else.
            apart = each_pass if counts[0] == each_pass * passes[0] else 1
            turns = [self._shares(own, _rounds(parts)[at::apart], ratio) for at in range(apart)]
            draws = [each for turn in itertools.zip_longest(*turns) for each in turn if each]
            draws = [
                self._in_order(each, by_rank[each[0].rank][each[0].number].step) for each in draws
            ]
            if not differ and len(ranks) > 1:
                self.alike.append(in_words(place))
        elif not is_steady:
            return None
        elif counts[0] * len(self._reference.data_ranks) == counts[1] * len(ranks) and (
            differ or ratio != 1
        ):  # one draw for each row, or for each pass
            starts = range(0, len(parts[0]), each_pass)
            every = [p for at in starts for of_rank in parts for p in of_rank[at : at + each_pass]]
            size, mine = len(self._reference.data_ranks), self._reference.part_of(own)
            draws = [[p] for at, p in enumerate(every) if at // each_pass % size == mine]
        elif ratio == 1:
            draws = [[each] for each in parts[self._lender % len(parts)]]
            if differ:
                self.one_of_several.append(in_words(place))
        else:
            return None
        self.draws_differ |= differ or any(
            [by_rank[each.rank][each.number].mark for each in fed] != [draw.mark]
            for fed, draw in zip(draws, ours, strict=False)
        )
        return FedDraws(other, draws, is_by_rows)

    def _in_order(self, parts: list[Part], step: int) -> list[Part]:
        if not (order := self._orders.get(step)):
            return parts
        rows = [replace(p, start=at, stop=at + 1) for p in parts for at in range(p.start, p.stop)]
        return [rows[at] for at in order] if len(rows) == len(order) else parts


def doubled(feed: Feed) -> Feed:
    """With every row twice."""

    def twice(turns: list[list[Part]]) -> list[list[Part]]:
        return [each * 2 for each in turns]

    loaders = {
        name: replace(fed, epochs=[e and replace(e, batches=twice(e.batches)) for e in fed.epochs])
        for name, fed in feed.loaders.items()
    }
    draws = {
        place: replace(fed, draws=twice(fed.draws)) if fed.is_by_rows else fed
        for place, fed in feed.draws.items()
    }
    passes = {step: twice(each) for step, each in feed.passes.items()}
    return replace(feed, loaders=loaders, draws=draws, passes=passes)


def in_words(place: str) -> str:
    return place.rpartition("#")[0]


def _paired(own: Reader, theirs: Reader) -> list[tuple[str, str | None]]:
    """Two scripts that are not one file are taken to draw in the same order."""
    ours, others = list(own.sources.draws), list(theirs.sources.draws)
    spare = [each for each in others if each not in ours]
    found: list[tuple[str, str | None]] = []
    for place in ours:
        steady = bool(_in_step(own.sources.draws[place], 2))
        fitting = (
            each
            for each in spare
            if each.split()[0] == place.split()[0]
            if steady == bool(_in_step(theirs.sources.draws[each], 2))
        )
        other = place if place in others else next(fitting, None)
        spare = [each for each in spare if each != other]
        found.append((place, other))
    return found


def _in_step(draws: Sequence[Draw], step: int) -> int:
    return sum(each.step == step for each in draws)


def _is_by_rows(place: str, draw: Draw, reader: Reader, loosely: bool) -> bool:
    """`loosely`, rows may be flattened with what follows them, or be cut into micro-batches."""
    rows = reader.rows(1)
    if not draw.shape or place.startswith("randperm"):
        return False
    if loosely:
        return not rows or draw.shape[0] % rows[0] == 0
    return draw.shape[0] in (*rows[:1], sum(rows))


def _batches_for_one(own: Reader, theirs: Reader, loader: int) -> Fraction:
    """How many batches a rank of the candidate takes while the reference takes one.

    The second step tells, since the first may fetch ahead. An epoch's end upsets that count.
    """
    firsts = [each.trained_epochs(loader)[0][1] for each in (theirs, own)]
    counts = [sum(batch.step == 2 for batch in each.batches) for each in firsts]
    so_far = [sum(batch.step <= 2 for batch in each.batches) for each in firsts]
    goes_on = all(n != e.length and not e.ended for n, e in zip(so_far, firsts, strict=True))
    if all(counts) and (goes_on or counts[0] == counts[1]):
        return Fraction(*counts)
    if len({sum(batch.step == 1 for batch in each.batches) for each in firsts}) == 1:
        return Fraction(1)
    return Fraction(*(len(each.run.steps[1].batches) or 1 for each in (theirs, own)))


def _rounds(by_rank: Sequence[Sequence[Part]]) -> list[Round]:
    return [list(filter(None, each)) for each in itertools.zip_longest(*by_rank)]


def _cut(parts: Sequence[Part], pieces: int) -> list[list[Part]]:
    """Into so many runs of rows, as even as can be."""
    ends = list(itertools.accumulate(each.stop - each.start for each in parts))
    edges = [-(-ends[-1] * at // pieces) for at in range(pieces + 1)]
    found: list[list[Part]] = [[] for _ in range(pieces)]
    for piece, (low, high) in zip(found, itertools.pairwise(edges), strict=True):
        for part, end in zip(parts, ends, strict=True):
            shift = part.stop - end
            start, stop = max(part.start, low + shift), min(part.stop, high + shift)
            if start < stop:
                piece.append(replace(part, start=start, stop=stop))
    return found
