"""Lines up the two sides token by token, where their rows are not the same."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity.core.arrays import checksum, identical, is_float, widened
from parity.core.pieces import Joined, Piece, join
from parity.core.wording import count
from parity.judge.diagnosis import Cause
from parity.subjects.script.lines import Tensor, index_from
from parity.subjects.script.matching.documents import Document, Text, documents_of, unpacked
from parity.subjects.script.recording import Rank

Texts = Mapping[int, Text]
_MANY = 2**17
"""More tokens take seconds to line up, so that is tried only if both sides have the same."""
_WORTH_NAMING = 1e-3
"""Of the largest error. A token with less may have only rounding."""


@dataclass
class Numbered:
    """One run's documents. Tokens whose outputs should be equal have the same number."""

    documents: list[Document]
    numbers: dict[int, np.ndarray]
    """By pass, in the shape of its tokens; -1 for padding."""

    @property
    def count(self) -> int:
        return len({number for each in self.documents for number in self.of(each)})

    def of(self, document: Document) -> list[int]:
        return [int(self.numbers[batch][row, at]) for batch, row, at in document.spots]

    def of_output(self, line: Tensor, shape: tuple[int, ...]) -> np.ndarray | None:
        """The numbers along its leading axes, if it has something for each token or each row."""
        if (numbers := self.numbers.get(line.batch)) is None:
            return None
        if shape[:2] == numbers.shape:
            return numbers
        if len(shape) > 2 and shape[:2] == (len(numbers), 1):
            return numbers[:, -1:]
        if len(shape) > 1 and shape[0] == numbers.size:
            return numbers.ravel()
        if len(shape) == 2 and shape[0] == len(numbers):
            last = numbers.shape[1] - 1 - (numbers[:, ::-1] >= 0).argmax(1)
            return np.asarray(numbers[np.arange(len(numbers)), last])
        return None


@dataclass
class Tokens:
    reference: Numbered
    ranks: dict[int, Numbered]
    are_the_same: bool
    """Both sides have the same documents, and the candidate has each as often as the others."""
    lost: list[int] = field(default_factory=list)
    """The numbers of the reference's documents that no rank is given in full."""
    parted: list[int] = field(default_factory=list)
    """Those for which the sides have chosen other tokens."""
    compared: dict[tuple[int, str], set[int]] = field(default_factory=dict)
    """By the reference's layer and part: the tokens for which `joined` has found an output."""

    @property
    def decodes(self) -> bool:
        sides = (self.reference, *self.ranks.values())
        return any(each.given < len(each.tokens) for side in sides for each in side.documents)

    @property
    def has_left_padding(self) -> bool:
        sides = (self.reference, *self.ranks.values())
        return any((each[:, 0] < 0).any() for side in sides for each in side.numbers.values())

    @property
    def problem(self) -> str:
        total = count(len(self.reference.documents), "document")
        if self.lost:
            return f"{len(self.lost)} of the reference's {total} reach no rank, or not in full"
        return f"the ranks have other documents too, or some of the {total} more often than others"

    def prompts_seen(self) -> dict[tuple[int, int], float]:
        """By the pass and row of each of the reference's: how often the ranks get it. Empty if
        they have others too."""
        ours = [each for each in self.reference.documents if each.begins_anew]
        theirs = (d for side in self.ranks.values() for d in side.documents if d.begins_anew)
        wanted, found = (Counter(d.tokens[: d.given] for d in side) for side in (ours, theirs))
        prompts = {each.spots[0][:2]: each.tokens[: each.given] for each in ours}
        seen = {row: found[prompt] / wanted[prompt] for row, prompt in prompts.items()}
        return seen if found.keys() <= wanted.keys() else {}

    def joined(
        self, wanted: Tensor, expected: np.ndarray, lines: Sequence[tuple[Rank, Tensor]]
    ) -> Joined | None:
        """The ranks' outputs in the reference's layout. Where they have none, it is `expected`."""
        if (ours := self.reference.of_output(wanted, expected.shape)) is None:
            return None
        flat = expected.reshape(ours.size, *expected.shape[ours.ndim :])
        copies, errors = [flat.copy()], [np.full(len(flat), -1.0)]
        for numbers, arrays in self._by_pass(lines, ours):
            order = np.argsort(numbers, axis=None)
            numbers_in_order = numbers.ravel()[order]
            low = np.searchsorted(numbers_in_order, ours.ravel(), "left")
            high = np.searchsorted(numbers_in_order, ours.ravel(), "right")
            for copy, array in enumerate(arrays):
                array = array.reshape(numbers.size, *array.shape[numbers.ndim :])
                if array.shape[1:] != flat.shape[1:] or is_float(array) != is_float(flat):
                    continue
                if copy == len(copies):
                    copies.append(flat.copy())
                    errors.append(np.full(len(flat), -1.0))
                # Of several outputs for one token, the one furthest from the reference's counts.
                for extra in range(int(((high - low) * (ours.ravel() >= 0)).max())):
                    at = np.flatnonzero((low + extra < high) & (ours.ravel() >= 0))
                    values = array[order[low[at] + extra]].astype(flat.dtype)
                    error = _errors(values, flat[at])
                    worse = error > errors[copy][at]
                    copies[copy][at[worse]], errors[copy][at[worse]] = values[worse], error[worse]
        if (errors[0] < 0).all():
            return None
        own = self.compared.setdefault((wanted.of, wanted.part), set())
        own.update(ours.ravel()[errors[0] >= 0].tolist())
        for array, error in zip(copies[1:], errors[1:], strict=True):
            array[error < 0] = copies[0][error < 0]
        apart = [copies[0], *(each for each in copies[1:] if not identical(each, copies[0]))]
        return Joined(tuple(each.reshape(expected.shape) for each in apart))

    def first_apart(
        self,
        wanted: Tensor,
        expected: np.ndarray,
        found: Joined,
        sides: tuple[str, str] = ("the reference", "the candidate"),
    ) -> Iterator[str]:
        """Says at which token an output first goes wrong."""
        ours = self.reference.of_output(wanted, expected.shape)
        assert ours is not None
        flat = expected.reshape(ours.size, -1)
        errors = np.max([_errors(each.reshape(flat.shape), flat) for each in found.copies], 0)
        wrong = set(ours.ravel()[errors >= _WORTH_NAMING * errors.max()].tolist()) - {-1}
        places = (
            (number, at, document)
            for number, document in enumerate(self.reference.documents, 1)
            for at, token in enumerate(self.reference.of(document))
            if token in wrong and document.spots[at][0] == wanted.batch
        )
        if not (first := next(places, None)):
            return
        number, at, document = first
        token = self.reference.of(document)[at]
        rank, theirs = next(
            (rank, each)
            for rank, side in self.ranks.items()
            for each in side.documents
            if token in side.of(each)
        )
        yield (
            f"The first token that differs is number {at + 1} of document {number}: "
            f"{_spot(self.reference, document, at)} in {sides[0]}, and "
            f"{_spot(self.ranks[rank], theirs, at)} in {sides[1]}"
            f"{f', on rank {rank}' * (len(self.ranks) > 1)}."
        )
        if any(at >= each.given for each in (document, theirs)):
            yield Cause("That token is decoded, so look at the cache, and at its position.")
        elif document.spots[0][2] or theirs.spots[0][2]:
            yield Cause(
                "That document does not begin its row, so look at the positions that it is given, "
                "and at the mask that should hide what comes before it."
            )

    def _by_pass(
        self, lines: Sequence[tuple[Rank, Tensor]], wanted: np.ndarray
    ) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
        """Ranks that have the same tokens hold replicas or shards of one output."""
        groups: dict[Hashable, list[tuple[Rank, Tensor]]] = defaultdict(list)
        met: Counter[Hashable] = Counter()
        for run, line in (each for each in lines if each[0].rank in self.ranks):
            numbers = self.ranks[run.rank].of_output(line, line.whole or line.shape)
            if numbers is not None and np.isin(numbers[numbers >= 0], wanted).any():
                met[run.rank, (mark := checksum(numbers))] += 1
                groups[mark, met[run.rank, mark]].append((run, line))
        for group in groups.values():
            (run, line), *_ = group
            shape = line.whole or line.shape
            numbers = self.ranks[run.rank].of_output(line, shape)
            found = join(
                [
                    Piece(run.rank, run.read(t), index_from(t.index), None, t.term, t.factor)
                    for run, t in group
                ]
            )
            if numbers is not None and found.first is not None and found.first.shape == shape:
                yield numbers, found.copies


def match_tokens(reference: Texts, ranks: Mapping[int, Texts], has_cache: bool) -> Tokens | None:
    """The best way to read both sides as the same documents. None if they share no token."""
    if not (reference and any(ranks.values())):
        return None
    texts = [*reference.values(), *(each for own in ranks.values() for each in own.values())]
    if sum(each.ids.size for each in texts) > _MANY and not _have_the_same(reference, ranks):
        return None
    edges = Counter(int(token) for each in texts for token in each.ids[:, [0, -1]].ravel())
    pads = [None, *(token for token, _ in edges.most_common(3))]
    tried = []
    for pad, by_positions in itertools.product(pads, (True, False)):
        ours = documents_of(reference, pad, by_positions, has_cache)
        theirs = {r: documents_of(each, pad, by_positions, has_cache) for r, each in ranks.items()}
        known = {each.tokens for each in ours}
        theirs = {rank: list(unpacked(each, known, pad)) for rank, each in theirs.items() if each}
        ours = list(unpacked(ours, {each.tokens for own in theirs.values() for each in own}, pad))
        if ours and theirs:
            tried.append(found := lined_up(reference, ours, ranks, theirs))
            if found.are_the_same:
                return found
    best = min(tried, key=lambda each: (len(each.lost), len(each.parted)), default=None)
    return best if best and len(best.lost) < len(best.reference.documents) else None


def _have_the_same(reference: Texts, ranks: Mapping[int, Texts]) -> bool:
    """A quick look: all but padding come equally often, or a whole number of times as often."""
    ours, theirs = (
        Counter(np.concatenate([t.ids.ravel() for own in side for t in own.values()]).tolist())
        for side in ([reference], ranks.values())
    )
    ratios = Counter(theirs[each] / (ours[each] or 0.5) for each in ours.keys() | theirs.keys())
    return ratios.total() - max(ratios.values()) <= 2


def lined_up(
    reference: Texts,
    ours: list[Document],
    ranks: Mapping[int, Texts],
    theirs: Mapping[int, list[Document]],
) -> Tokens:
    """A token is known by those before it; or by its whole document, if both sides have all."""
    wanted = Counter(each.tokens for each in ours)
    found = Counter(each.tokens for own in theirs.values() for each in own)
    are_whole = wanted.keys() == found.keys()
    known: dict[Hashable, int] = {}

    def numbered(texts: Texts, documents: list[Document]) -> Numbered:
        numbers = {batch: np.full(each.ids.shape, -1) for batch, each in texts.items()}
        for document in documents:
            number = known.setdefault(document.tokens if are_whole else (), len(known))
            for token, (batch, row, at) in zip(document.tokens, document.spots, strict=True):
                number = numbers[batch][row, at] = known.setdefault(
                    (None, number, token), len(known)
                )
        return Numbered(documents, numbers)

    sides = {rank: numbered(ranks[rank], each) for rank, each in theirs.items()}
    is_even = are_whole and len({found[each] / wanted[each] for each in wanted}) == 1
    tokens = Tokens(numbered(reference, ours), sides, is_even)
    if not are_whole:
        _find_what_is_lacking(tokens)
    return tokens


def _find_what_is_lacking(tokens: Tokens) -> None:
    """After a token at which some decoding side chooses the next, the sides may part."""
    had, choosing, continued = set[int](), set[int](), set[int]()
    for side in (tokens.reference, *tokens.ranks.values()):
        for document in side.documents:
            numbers = side.of(document)
            if side is not tokens.reference:
                had.update(numbers)
                continued.update(numbers[:-1])
            choosing.update(numbers[document.given - 1 :] if document.given < len(numbers) else ())
    for at, numbers in enumerate(map(tokens.reference.of, tokens.reference.documents), 1):
        shared = list(itertools.takewhile(had.__contains__, numbers))
        if len(shared) == len(numbers):
            continue
        if not shared or shared[-1] not in choosing:
            tokens.lost.append(at)
        elif shared[-1] in continued:
            tokens.parted.append(at)


def _errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The largest for each token."""
    with np.errstate(invalid="ignore"):
        gaps = np.where(found == expected, 0.0, np.abs(widened(found) - widened(expected)))
    return np.asarray(np.nan_to_num(gaps, nan=np.inf).reshape(len(found), -1).max(1, initial=0))


def _spot(side: Numbered, document: Document, at: int) -> str:
    batch, row, column = document.spots[at]
    number = list(side.numbers).index(batch) + 1
    return f"[{row}, {column}]" + f" of pass {number}" * (len(side.numbers) > 1)
