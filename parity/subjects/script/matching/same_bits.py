"""Tells from the names of their parts that large tensors are the same, without reading them."""

import math
from dataclasses import replace

from parity.subjects.script.lines import BY_HAND, Kind, Tensor
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.search import Cut
from parity.subjects.script.matching.wholes import Whole
from parity.subjects.script.recording import Rank


def as_one_line(
    placement: Placement, whole: Whole, kind: Kind, step: int, part: str = ""
) -> Tensor | None:
    """The candidate's tensor, if it is large and finite, its shards lie end to end, and its
    replicas agree."""
    by_start: dict[int, Tensor] = {}
    for shard, cut in placement.parts[whole.name]:
        line = shard.run.find(kind, step, shard.variable.id, part)
        start = _start_of(cut, math.prod(shard.shape), whole.shape)
        if start is None or not (line and _is_plain(line)) or line.shape != shard.shape:
            return None
        if by_start.setdefault(start, line).content != line.content:
            return None
    lines, size = [by_start[each] for each in sorted(by_start)], 0
    for start, line in zip(sorted(by_start), lines, strict=True):
        if start != size or (line.dtype, line.times) != (lines[0].dtype, lines[0].times):
            return None
        size += math.prod(line.shape)
    parts = tuple(name for each in lines for name in each.parts)
    joined = replace(lines[0], shape=whole.shape, whole=None, index=None, parts=parts)
    return joined if size == whole.size else None


def same_steps(placement: Placement, whole: Whole, reference: Rank, step: int) -> dict[str, bool]:
    """Of the large ones: whether the update (under "") and each slot are the same to the bit.

    It is empty unless one kind of optimizer has taken this step on both sides, from one value.
    """

    def is_same(ours: Tensor | None, kind: Kind, step: int, part: str = "") -> bool:
        theirs = as_one_line(placement, whole, kind, step, part)
        return bool(ours and theirs and ours.content == theirs.content)

    has_one_home = len(whole.variables) == 1 and not placement.copies[whole.name]
    if not (has_one_home and has_same_optimizer(placement, whole, reference, step)):
        return {}
    if len(whole.shape) < 2 or not is_same(whole.start_line(reference, step), "value", step):
        return {}
    slots = (each for each in reference.tensors("slot", step) if each.of == whole.variables[0])
    found = {each.part: is_same(each, "slot", step, each.part) for each in slots if each.parts}
    return found | {"": is_same(whole.line(reference, "value", step + 1), "value", step + 1)}


def has_same_optimizer(placement: Placement, whole: Whole, reference: Rank, step: int) -> bool:
    ours = reference.steps[step].optimizers.get(whole.variables[0])
    if reference.steps[step].traced and not reference.steps[step].settings:
        return False  # optax shows neither the rule nor its rate
    return ours not in (None, BY_HAND) and all(
        shard.run.steps[step].optimizers.get(shard.variable.id) == ours
        for shard, _ in placement.parts[whole.name]
    )


def _is_plain(line: Tensor) -> bool:
    is_finite = line.largest is not None and math.isfinite(line.largest)
    return bool(line.parts) and is_finite and line.factor == 1 and not line.term


def _start_of(cut: Cut, size: int, shape: tuple[int, ...]) -> int | None:
    """Where a shard begins in the flattened whole, if all of it is one run of that."""
    if cut.transposed or cut.is_rearranged or cut.source not in (None, (range(size),)):
        return None
    if not cut.index:
        return 0
    first, *others = cut.index
    if not isinstance(first, range) or first.step != 1:
        return None
    if cut.flat:
        return first.start
    return first.start * math.prod(shape[1:]) if others == [*map(range, shape[1:])] else None
