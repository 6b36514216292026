"""The `data` check: which of the reference's rows each of the candidate's passes was given."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from parity.core.arrays import checksum, eps_of, is_float, widened
from parity.core.mesh import Mesh
from parity.core.wording import count
from parity.judge import ranks as wording
from parity.judge.constants import UNSTEADY
from parity.subjects.script.lines import Tensor
from parity.subjects.script.matching.documents import Text, texts_of
from parity.subjects.script.matching.search import comparable
from parity.subjects.script.matching.tokens import Tokens, match_tokens
from parity.subjects.script.recording import Rank

Row = tuple[int, int]
"""One of the reference's passes, and a position in its batch."""


@dataclass(frozen=True)
class Block:
    """What one pass of the candidate's got."""

    rows: tuple[Row | None, ...]
    axis: int = 0
    columns: tuple[int, ...] | None = None
    """If it got only these positions of each row, as under context parallelism."""
    width: int | None = None
    """If its rows are padded to another length than the reference's."""

    @cached_property
    def passes(self) -> set[int]:
        """Those of the reference that it has rows of."""
        return {row[0] for row in self.rows if row}


@dataclass(frozen=True)
class _Match:
    equals: list[tuple[Row, ...]]
    """For each row, those of the reference that it is equal to."""
    axis: int
    columns: tuple[int, ...] | None
    width: int | None = None

    @property
    def share(self) -> float:
        return sum(map(bool, self.equals)) / max(1, len(self.equals))


@dataclass
class Rows:
    """Of one step."""

    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """Of the first input of each of the reference's passes."""
    blocks: dict[tuple[int, int], Block] = field(default_factory=dict)
    """By rank and pass."""
    compared: bool = False
    problem: str = ""
    excusable: bool = False
    """Right gradients would show that the problem is only padding, or another encoding."""
    seen: dict[Row, float] = field(default_factory=dict)
    """How often the ranks get each of the reference's rows."""
    foreign: int = 0
    """How many of theirs are not the reference's."""
    tokens: Tokens | None = None
    """If the sides are lined up by their tokens, and not by their rows."""


def inputs_by_pass(run: Rank, step: int) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = {each: [] for each in run.steps[step].batches}
    for line in run.tensors("input", step):
        if line.batch in found and line.shape and 0 not in line.shape:
            found[line.batch].append(line)
    return found


def texts_in(run: Rank, step: int) -> dict[int, Text]:
    return texts_of(run, inputs_by_pass(run, step))


def match_rows(reference: Rank, candidate: Sequence[Rank], step: int, mesh: Mesh) -> Rows:
    rows, infers = _by_rows(reference, candidate, step, mesh), reference.steps[step].infers
    is_padded = any(each.width for each in rows.blocks.values())
    if not (rows.problem or is_padded or infers):
        return rows
    ours, theirs = texts_in(reference, step), {r.rank: texts_in(r, step) for r in candidate}
    if not (tokens := match_tokens(ours, theirs, has_cache=infers)):
        widths = {each.ids.shape[1] for each in ours.values()}
        if infers and 1 in widths and len(widths) > 1 and not _are_all_whole(rows):
            rows.compared, rows.blocks = False, {}  # it decodes, and lone tokens match by chance
        return rows
    if infers and tokens.decodes:
        # A lone token says nothing of its row, unless all ranks take the reference's passes.
        is_better = bool(rows.problem) or not _are_all_whole(rows)
    elif rows.problem:
        is_better = tokens.are_the_same or (infers and not any(rows.seen.values()))
    else:
        is_better = is_padded and tokens.are_the_same and tokens.has_left_padding
    if is_better:
        rows.tokens, rows.problem, rows.excusable = tokens, "", False
    elif rows.problem and not any(rows.seen.values()):
        rows.problem = tokens.problem
    return rows


def _are_all_whole(rows: Rows) -> bool:
    wholes = {tuple((b, at) for at in range(shape[0])) for b, shape in rows.shapes.items()}
    return all(each.rows in wholes and not each.width for each in rows.blocks.values())


def _by_rows(reference: Rank, candidate: Sequence[Rank], step: int, mesh: Mesh) -> Rows:
    lines = {batch: each for batch, each in inputs_by_pass(reference, step).items() if each}
    firsts = {batch: reference.read(each[0]) for batch, each in lines.items()}
    rows = Rows({batch: each.shape for batch, each in firsts.items()})
    tracked = any(each[0].tracked for each in lines.values())
    matches: dict[tuple[int, int], _Match] = {}
    given: dict[Hashable, Block] = {}
    uses: Counter[tuple[Row, Hashable]] = Counter()
    for run in candidate:
        met: Counter[Hashable] = Counter()
        for batch, inputs in inputs_by_pass(run, step).items():
            options = (_best_match(run.read(each), firsts) for each in inputs)
            match = max(filter(None, options), key=lambda each: each.share, default=None)
            later_stage = not tracked and any(each.tracked for each in inputs)
            if match is None or (later_stage and match.share < 1):
                continue
            if not later_stage:
                matches[run.rank, batch] = match
            met[content := tuple(checksum(run.read(each)) for each in inputs)] += 1
            if (content, met[content]) not in given:  # ranks with the same inputs are replicas
                alike = _Companions(reference, lines, run, inputs, match)
                given[content, met[content]] = _chosen(match, uses, alike)
            rows.blocks[run.rank, batch] = given[content, met[content]]
    if matches:
        rows.compared = True
        rows.problem, rows.excusable = _problem(rows, matches, firsts, mesh)
    return rows


class _Companions:
    """The other inputs, such as a mask, tell apart rows whose first inputs are equal."""

    def __init__(
        self,
        reference: Rank,
        theirs: dict[int, list[Tensor]],
        run: Rank,
        ours: list[Tensor],
        match: _Match,
    ) -> None:
        self._theirs: dict[int, dict[str, np.ndarray]] = {}
        self._ours: dict[str, np.ndarray] = {}
        if match.axis == 0 and any(len(each) > 1 for each in match.equals):
            self._theirs = {b: {t.part: reference.read(t) for t in ts} for b, ts in theirs.items()}
            self._ours = {t.part: run.read(t) for t in ours if t.shape[0] == len(match.equals)}

    def differences(self, at: int, row: Row) -> int:
        theirs = self._theirs.get(row[0], {})
        shared = [part for part in self._ours if len(theirs.get(part, ())) > row[1]]
        return sum(not np.array_equal(self._ours[p][at], theirs[p][row[1]]) for p in shared)


def _chosen(match: _Match, uses: Counter[tuple[Row, Hashable]], alike: _Companions) -> Block:
    """Among equal rows, those that stand side by side in the reference as they do here."""
    starts = Counter((b, n - at) for at, equals in enumerate(match.equals) for b, n in equals)
    rows = []
    for at, equals in enumerate(match.equals):
        scores = [
            (
                alike.differences(at, row),
                uses[row, match.columns],
                -starts[row[0], row[1] - at],
                row,
            )
            for row in equals
        ]
        rows.append(row := min(scores)[-1] if scores else None)
        if row:
            uses[row, match.columns] += 1
    return Block(tuple(rows), match.axis, match.columns, match.width)


def _best_match(local: np.ndarray, firsts: dict[int, np.ndarray]) -> _Match | None:
    """None if it is no tensor of the kind that the reference is given."""
    best = None
    for match in _matches(
        local, {b: a for b, a in firsts.items() if is_float(a) == is_float(local)}
    ):
        if best is None or match.share > best.share:
            best = match
        if best.share == 1:
            break
    return best


def _matches(local: np.ndarray, firsts: dict[int, np.ndarray]) -> Iterator[_Match]:
    def same_size(axis: int) -> dict[int, np.ndarray]:
        size = local.size // local.shape[axis]
        fitting = {
            b: a for b, a in firsts.items() if a.ndim > axis and a.size == size * a.shape[axis]
        }
        return {batch: np.moveaxis(each, axis, 0) for batch, each in fitting.items()}

    if fitting := same_size(0):
        yield _Match(_equal_rows(local, fitting), 0, None)
    if local.ndim < 2:
        return
    for moved in (np.moveaxis(local, 1, -1), np.moveaxis(local, -1, 1)) if local.ndim > 2 else ():
        # A port may have its channels last, or first.
        if fitting := {
            b: a for b, a in firsts.items() if a.shape[1:] == moved.shape[1:] != local.shape[1:]
        }:
            yield _Match(_equal_rows(moved, fitting), 0, None)
    alike = {
        b: a for b, a in firsts.items() if a.ndim == local.ndim and a.shape[2:] == local.shape[2:]
    }
    if len(local) in {len(each) for each in alike.values()} and (fitting := same_size(1)):
        yield _Match(_equal_rows(np.moveaxis(local, 1, 0), fitting), 1, None)
    if local.ndim == 2 and not is_float(local):  # each batch may be padded to its longest row
        for pad in _pads(alike):
            equals = _by_mark(local, alike, partial(_unpadded, pad=pad))
            yield _Match(equals, 0, None, local.shape[1])
    for width in {each.shape[1] for each in alike.values()}:
        for columns in _column_sets(local.shape[1], width):
            parts = {b: a[:, columns] for b, a in alike.items() if a.shape[1] == width}
            yield _Match(_equal_rows(local, parts), 0, tuple(columns))


def _pads(wholes: dict[int, np.ndarray]) -> list[int]:
    edges = Counter(int(each) for a in wholes.values() for each in a[:, [0, -1]].ravel())
    return list(dict.fromkeys([*(each for each, _ in edges.most_common(3)), 0])) if wholes else []


def _unpadded(row: np.ndarray, pad: int) -> Hashable:
    real = np.flatnonzero(row != pad)
    return row[real[0] : real[-1] + 1].astype(np.int64).tobytes() if real.size else b""


def _column_sets(size: int, width: int) -> Iterator[list[int]]:
    """Blocks, even or not; then one in every few; then a block from each end."""
    if size >= width:
        return
    parts = round(width / size)
    starts = {*range(0, width - size + 1, size), *range(width - size, -1, -size)}
    starts |= set(range(0, width - size + 1, size + 1))
    yield from (list(range(at, at + size)) for at in sorted(starts))
    if size * parts == width:
        yield from (list(range(at, width, parts)) for at in range(parts))
        halves = np.arange(width).reshape(2 * parts, -1) if size % 2 == 0 else ()
        yield from (
            [*halves[at].tolist(), *halves[-1 - at].tolist()] for at in range(len(halves) // 2)
        )


def _by_mark(
    local: np.ndarray, wholes: dict[int, np.ndarray], mark: Callable[[np.ndarray], Hashable]
) -> list[tuple[Row, ...]]:
    table = defaultdict(list)
    for batch, whole in wholes.items():
        for at, row in enumerate(whole):
            table[mark(row)].append((batch, at))
    return [tuple(table.get(mark(row), ())) for row in local]


def _equal_rows(local: np.ndarray, wholes: dict[int, np.ndarray]) -> list[tuple[Row, ...]]:
    """Floats may differ by the rounding of whatever prepared them."""
    dtypes = ("float32", local.dtype, *(each.dtype for each in wholes.values()))
    eps = max(map(eps_of, dtypes)) if is_float(local) else 0
    pairs = {batch: comparable(local, each) for batch, each in wholes.items()}
    dtype = np.float64 if is_float(local) else np.int64
    local = next(iter(pairs.values()))[0].astype(dtype).reshape(len(local), -1)
    wholes = {
        batch: each.astype(dtype).reshape(len(each), -1) for batch, (_, each) in pairs.items()
    }
    found = _by_mark(local, wholes, lambda row: (zlib.crc32(row.tobytes()), row.sum().tobytes()))
    reach = min(UNSTEADY * eps, max(eps, UNSTEADY * eps_of("float32")))
    for at in (at for at, each in enumerate(found) if eps and not each):
        limit = reach * np.abs(local[at]).max()
        found[at] = tuple(
            (batch, int(row))
            for batch, whole in wholes.items()
            for row in np.flatnonzero(np.abs(whole[:, 0] - local[at, 0]) <= limit)
            if np.abs(widened(whole[row]) - local[at]).max() <= limit
        )
    return found


def _problem(
    rows: Rows, matches: dict[tuple[int, int], _Match], firsts: dict[int, np.ndarray], mesh: Mesh
) -> tuple[str, bool]:
    """It also fills in how often each row is seen."""
    axis = Counter(each.axis for each in matches.values()).most_common(1)[0][0]
    cut = any(each.columns for each in matches.values())
    seen = {
        batch: np.zeros((each.shape[axis], each.shape[1] if cut and each.ndim > 1 else 1))
        for batch, each in firsts.items()
        if each.ndim > axis
    }
    foreign: Counter[int] = Counter()
    holders: dict[Row, set[int]] = defaultdict(set)
    for (rank, _), match in matches.items():
        for equals in match.equals:
            foreign[rank] += not equals or match.axis != axis
            for batch, at in equals if match.axis == axis else ():
                seen[batch][at, list(match.columns) if match.columns else ...] += 1 / len(equals)
                holders[batch, at].add(rank)
    rows.foreign = foreign.total()
    rows.seen = {(b, at): float(n) for b, each in seen.items() for at, n in enumerate(each.max(1))}
    least, most = (np.concatenate([f(a, axis=1) for a in seen.values()]) for f in (np.min, np.max))
    total, missing, sentences = len(least), int((least == 0).sum()), []
    usual = np.median(most[most > 0]) if most.any() else 0
    if not most.any():
        return f"none of the reference's {count(total, 'row')} reaches any rank", True
    if missing:
        part = " (or a part of them)" * cut
        sentences.append(f"{missing} of the reference's {count(total, 'row')}{part} reach no rank")
        if shared := next((each for each in holders.values() if len(each) > 1), None):
            sentences.append(f"{wording.in_words(shared, mesh)} get the same rows")
    if uneven := int((~np.isclose(most, usual) & (most > 0) | ~np.isclose(least, most)).sum()):
        sentences.append(f"{count(uneven, 'row')} come more or less often than the others")
    if strangers := +foreign:
        where = wording.in_words(strangers, mesh)
        sentences.append(f"{count(strangers.total(), 'row')} on {where} are not the reference's")
    return "; ".join(sentences), not missing
