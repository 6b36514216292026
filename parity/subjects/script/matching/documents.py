"""Reads the documents that a run's passes were given, however they are padded, packed or split."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from parity.core.arrays import is_float
from parity.subjects.script.lines import Tensor
from parity.subjects.script.recording import Rank

Spot = tuple[int, int, int]
"""A pass, a row of its batch, and a position in that row."""
_NO_TOKENS = re.compile("mask|pos|label|target|type|seq|len")
"""In the name of an argument."""


@dataclass
class Document:
    tokens: tuple[int, ...]
    spots: list[Spot]
    given: int
    """So many tokens came at once. The others were added one pass at a time, as in decoding."""

    @property
    def begins_anew(self) -> bool:
        """It is not the last pass's once more, with a token added."""
        return self.given == len(self.tokens) or self.spots[0][0] != self.spots[-1][0]

    def part(self, start: int, stop: int) -> "Document":
        return Document(self.tokens[start:stop], self.spots[start:stop], stop - start)


@dataclass
class Text:
    """What one pass was given."""

    root: int
    ids: np.ndarray
    mask: np.ndarray | None = None
    """True for a real token. It also has columns for those in the cache."""
    positions: np.ndarray | None = None


@dataclass
class _History:
    """The last pass of one model."""

    rows: list[Document] = field(default_factory=list)
    width: int = 0


def texts_of(run: Rank, inputs: Mapping[int, list[Tensor]]) -> dict[int, Text]:
    """By pass. Empty unless each is given one batch of tokens, and no other data."""
    found = {batch: _text(run, lines) for batch, lines in inputs.items() if lines}
    texts = {batch: each for batch, each in found.items() if each}
    return texts if len(texts) == len(found) else {}


def documents_of(
    texts: Mapping[int, Text], pad: int | None, by_positions: bool, has_cache: bool
) -> list[Document]:
    """`pad` is for rows with no mask. With `by_positions`, one begins wherever those fall."""
    found: list[Document] = []
    histories: dict[int, _History] = {}
    for batch, text in texts.items():
        last, width = histories.get(text.root, _History()), text.ids.shape[1]
        follows = len(last.rows) == len(text.ids)
        goes_on = has_cache and follows and _goes_on(text, last.width)
        if text.mask is not None and text.mask.shape[1] > width and not goes_on:
            return []  # what its cache holds is unknown
        rows = []
        for row, ids in enumerate(text.ids):
            columns = _real_columns(text, row, None if goes_on else pad)
            own = Document(tuple(ids[columns].tolist()), [], len(columns))
            own.spots = [(batch, row, at) for at in columns.tolist()]
            if goes_on:
                before = last.rows[row]
                before.tokens, before.spots = before.tokens + own.tokens, before.spots + own.spots
                rows.append(before)
                continue
            if follows and own.tokens[:-1] == last.rows[row].tokens:  # decoding with no cache
                own.given = last.rows[row].given
            rows.append(own)
            if by_positions and text.positions is not None:
                falls = np.flatnonzero(np.diff(text.positions[row][columns]) <= 0) + 1
                if edges := falls.tolist():
                    found += map(own.part, [0, *edges], [*edges, len(columns)])
                    continue
            found.append(own)
        histories[text.root] = _History(rows, width + last.width * goes_on)
    return [each for each in found if each.tokens]


def unpacked(
    documents: list[Document], known: Collection[tuple[int, ...]], pad: int | None
) -> Iterator[Document]:
    """A row that is several of the `known` documents, end to end, is taken apart."""
    lengths = sorted({len(each) for each in known}, reverse=True)
    for whole in documents:
        tokens = whole.tokens
        parts: dict[int, list[tuple[int, int]]] = {0: []}
        """By how many tokens they account for."""
        for at in range(len(tokens)) if tokens not in known else ():
            if at in parts:
                for length in (n for n in lengths if at + n <= len(tokens)):
                    if tokens[at : at + length] in known:
                        parts.setdefault(at + length, [*parts[at], (at, at + length)])
                if tokens[at] == pad:
                    parts.setdefault(at + 1, parts[at])
        yield from [whole.part(*each) for each in parts.get(len(tokens), ())] or [whole]


def _goes_on(text: Text, cached: int) -> bool:
    width = text.ids.shape[1]
    if text.mask is not None and text.mask.shape[1] > width:
        return bool(text.mask.shape[1] == cached + width)
    return width == 1 or (text.positions is not None and bool(text.positions[0, 0] == cached))


def _real_columns(text: Text, row: int, pad: int | None) -> np.ndarray:
    ids = text.ids[row]
    if text.mask is not None:
        return np.flatnonzero(text.mask[row, -len(ids) :])
    real = np.flatnonzero(ids != pad)
    return np.arange(real[0], real[-1] + 1) if real.size else real


def _text(run: Rank, lines: list[Tensor]) -> Text | None:
    whole_numbers = [t for n in (2, 1) for t in lines if "int" in t.dtype and len(t.shape) == n]
    if not (named := [each for each in whole_numbers if not _NO_TOKENS.search(each.part)]):
        return None
    text = Text(named[0].of, np.atleast_2d(run.read(named[0])))
    for line in (each for each in lines if each is not named[0]):
        array, is_mask = run.read(line), "mask" in line.part
        if line.of != text.root and line in named and not np.array_equal(array, text.ids):
            return None
        is_of_rows = len(array) == named[0].shape[0] and text.ids.shape[1] not in array.shape[1:]
        is_data = line.part.endswith("input_ids") or (
            is_float(array) and is_of_rows and not is_mask
        )
        if is_float(array) and len(named[0].shape) == 1 and not (is_mask or "pos" in line.part):
            return None  # those numbers are timesteps or classes, and this is the data
        if "pos" in line.part:
            if array.shape in (text.ids.shape, text.ids.shape[1:], (1, text.ids.shape[1])):
                text.positions = np.broadcast_to(array, text.ids.shape)
        elif (mask := _mask(array, text.ids, is_mask)) is not None:
            text.mask = mask if is_mask or not mask.all() else text.mask
        elif is_data and not np.array_equal(array, text.ids):
            return None  # an image, or an encoder's text
    return text


def _mask(array: np.ndarray, ids: np.ndarray, is_named: bool) -> np.ndarray | None:
    """Some mark the real tokens, and some the padding. That is all one token."""
    if array.ndim != 2 or len(array) != len(ids) or array.shape[1] < ids.shape[1]:
        return None
    if not (is_named or np.isin(array, (0, 1)).all()):
        return None
    for real in (array != 0, array == 0):
        if real.any(1).all() and len(np.unique(ids[~real[:, -ids.shape[1] :]])) < 2:
            return np.asarray(real)
    return np.asarray(array != 0) if is_named else None
