"""A variable's values, gradients and slots: from the reference's ranks, and back to them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from parity.core.arrays import eps_of, identical, is_float, widened
from parity.judge.constants import UNSTEADY
from parity.judge.floors import distance
from parity.subjects.script.joining.holders import Copy, Holder
from parity.subjects.script.joining.layout import Spread
from parity.subjects.script.lines import Kind, Tensor
from parity.subjects.script.recording import Rank


class Apart(Exception):
    """Its arguments are two ranks whose tensors can't be made into one."""


def whole_of(
    spread: Spread, ranks: Sequence[Rank], wanted: Tensor, is_strict: bool
) -> np.ndarray | None:
    """`wanted` says which kind, step and part. Unless `is_strict`, the first replica counts."""
    blocks: list[tuple[int, np.ndarray] | None] = []
    for part in spread.parts:
        copies: Iterator[tuple[int, np.ndarray | None]]
        copies = ((copy[0].run.rank, _block(copy, ranks, wanted)) for copy in part)
        if wanted.kind == "gradient" and _terms(part[0][0], ranks, wanted.step):
            copies = iter([(part[0][0].run.rank, _sum(part, ranks, wanted))])
        found = ((rank, each) for rank, each in copies if each is not None)
        blocks.append(first := next(found, None))
        for rank, other in found if first and is_strict else ():
            if first and not is_replica(first[1], other):
                raise Apart(first[0], rank)
    if not (present := list(filter(None, blocks))):
        return None
    if len(blocks) == 1 or not present[0][1].ndim:
        for rank, other in present[1:]:
            if not is_replica(present[0][1], other):
                raise Apart(present[0][0], rank)
        return present[0][1]
    whole = np.zeros(spread.shape, present[0][1].dtype)  # for an expert that no token reached
    for number, each in enumerate(blocks):
        if each:
            spread.block(whole, number)[...] = each[1]
    return whole


def shards_of(
    spread: Spread, ranks: Sequence[Rank], kind: Kind, whole: np.ndarray
) -> Iterator[tuple[Holder, np.ndarray]]:
    for number, holder in spread.holders():
        if kind == "slot" and not whole.ndim:
            yield holder, whole
            continue
        array = holder.take(spread.block(whole, number))
        if kind == "gradient" and (term := _terms(holder, ranks, 1)):
            array = array if not any(term) else np.zeros_like(array)
        yield holder, np.ascontiguousarray(array).reshape(holder.shape)


def is_replica(a: np.ndarray, b: np.ndarray) -> bool:
    """Each rank may have computed it with threads of its own. In 16 bits, one ulp is much."""
    if identical(a, b) or a.shape != b.shape or not is_float(a):
        return identical(a, b)
    eps = max(eps_of(a.dtype), UNSTEADY * eps_of("float32"))
    return distance(a, b).two <= eps * distance(a).two


def _block(copy: Copy, ranks: Sequence[Rank], wanted: Tensor) -> np.ndarray | None:
    """A slot that is a lone number, as a count of steps is, stays one."""
    found = [(each, _read(each, ranks, wanted)) for each in copy]
    if not (present := [(holder, array) for holder, array in found if array is not None]):
        return None
    first = present[0][1]
    if wanted.kind == "slot" and not first.ndim and all(identical(first, a) for _, a in present):
        return first
    block = np.zeros(copy[0].block, first.dtype)
    for holder, array in present:
        if array.size != math.prod(holder.shape):
            raise Apart(copy[0].run.rank, holder.run.rank)
        holder.put(block, array)
    return block


def _sum(part: Sequence[Copy], ranks: Sequence[Rank], wanted: Tensor) -> np.ndarray | None:
    """Of a gradient that the runtime declares to be a partial sum."""
    by_term = {_terms(copy[0], ranks, wanted.step): copy for copy in part}
    blocks = (_block(copy, ranks, wanted) for copy in by_term.values())
    terms = [each for each in blocks if each is not None]
    return np.asarray(sum(map(widened, terms)), terms[0].dtype) if terms else None


def _terms(holder: Holder, ranks: Sequence[Rank], step: int) -> tuple[int, ...]:
    line = ranks[holder.run.rank].find("gradient", step, holder.variable.id)
    return line.term if line else ()


def _read(holder: Holder, ranks: Sequence[Rank], wanted: Tensor) -> np.ndarray | None:
    run = ranks[holder.run.rank]
    if (line := run.find(wanted.kind, wanted.step, holder.variable.id, wanted.part)) is None:
        return None
    array = run.read(line)
    return array if line.factor == 1 else np.asarray(array * line.factor, array.dtype)
