"""A variable on the ranks that hold it, as far as their runtime says where each part lies."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.core.arrays import checksum
from parity.core.pieces import selection
from parity.subjects.script.lines import Kind, Name, Shape, Variable, index_from
from parity.subjects.script.matching.search import is_constant
from parity.subjects.script.recording import Rank


@dataclass(frozen=True, eq=False)
class Holder:
    """One variable of one rank's. Its block is the tensor that the runtime knows it as a part of,
    which the script may in turn have cut by hand from a larger one."""

    run: Rank
    variable: Variable
    shape: Shape

    @property
    def block(self) -> Shape:
        return self.variable.whole or self.shape

    @property
    def cut(self) -> Hashable:
        return self.variable.start, index_from(self.variable.index), self.shape

    @property
    def is_stepped(self) -> bool:
        return any(self.variable.id in each.optimizers for each in self.run.steps.values())

    @property
    def is_reached(self) -> bool:
        return any(self.variable.id in each.reached for each in self.run.steps.values())

    def take(self, block: np.ndarray) -> np.ndarray:
        if (start := self.variable.start) is not None:
            return block.flat[start : start + math.prod(self.shape)].reshape(self.shape)
        return block[selection(index_from(self.variable.index))]

    def put(self, block: np.ndarray, part: np.ndarray) -> None:
        if (start := self.variable.start) is not None:
            block.flat[start : start + part.size] = part.reshape(-1)
        else:
            block[selection(index_from(self.variable.index))] = part.reshape(self.shape)


Copy = list[Holder]
"""Holders that have one block between them."""
Parts = list[list[Copy]]
"""The copies by their values, in the order of the ranks."""


class Held:
    """All that the ranks have under one name."""

    def __init__(self, name: Name, holders: Sequence[Holder], stages: Sequence[list[int]]) -> None:
        self.name, self.holders = name, holders
        # A stage may keep the whole model, and use only its own layers.
        using = {each.run.rank for each in holders if each.is_reached}
        ranks = {rank for stage in stages if using & {*stage} for rank in stage}
        used = [each for each in holders if each.run.rank in ranks] or holders
        choices = ([each for each in used if each.is_stepped == wanted] for wanted in (True, False))
        self.copies = next(filter(None, map(_copies, choices)), [])
        """The optimizer's own, if it has any. Empty if the declared parts leave a gap."""
        self.is_trained = bool(using)

    @cached_property
    def is_constant(self) -> bool:
        """As a bias of zeros is, whose first values can't tell a shard from a replica."""
        firsts = [array for copy in self.copies for array in _arrays(copy, "value", 1)]
        return all(map(is_constant, firsts)) and len({a.flat[0].item() for a in firsts}) == 1

    @cached_property
    def parts(self) -> Parts:
        if not (self.is_constant and self.is_trained):
            return self.told_apart_by("value", [1])
        return self.told_apart_by("gradient", list(self.holders[0].run.steps))

    def told_apart_by(self, kind: Kind, steps: Sequence[int]) -> Parts:
        found = defaultdict(list)
        for copy in self.copies:
            marks = (checksum(array) for step in steps for array in _arrays(copy, kind, step))
            found[copy[0].block, *marks].append(copy)
        return list(found.values())


def held_by(ranks: Sequence[Rank], stages: Sequence[list[int]]) -> dict[Name, Held]:
    """A tensor that only an optimizer holds goes by its number among those, in model -1."""
    found: dict[Name, list[Holder]] = defaultdict(list)
    for run in ranks:
        bare = [key for key, each in run.variables.items() if not each.names]
        for key, variable in run.variables.items():
            line = next(filter(None, (run.find("value", step, key) for step in run.steps)), None)
            if line and math.prod(line.shape):
                name = variable.names[0] if variable.names else (-1, f"parameter{bare.index(key)}")
                found[name].append(Holder(run, variable, line.shape))
    return {name: Held(name, holders, stages) for name, holders in found.items()}


def ranks_by_part(parts: Parts) -> list[list[int]]:
    return [sorted({each.run.rank for copy in part for each in copy}) for part in parts]


def _copies(holders: Sequence[Holder]) -> list[Copy]:
    """On a mesh, the first holder of each cut goes with the first of every other, and so on."""
    by_cut: dict[Shape, dict[Hashable, list[Holder]]] = defaultdict(lambda: defaultdict(list))
    for each in holders:
        by_cut[each.block][each.cut].append(each)
    copies = [
        [alike[min(number, len(alike) - 1)] for alike in cuts.values()]
        for cuts in by_cut.values()
        for number in range(max(map(len, cuts.values())))
    ]
    return sorted(copies, key=lambda copy: copy[0].run.rank) if all(map(_covers, copies)) else []


def _covers(copy: Copy) -> bool:
    covered = np.zeros(copy[0].block, bool)
    try:
        for each in copy:
            each.put(covered, np.ones(each.shape, bool))
    except (ValueError, IndexError):
        return False
    return bool(covered.all())


def _arrays(copy: Copy, kind: Kind, step: int) -> Iterator[np.ndarray]:
    found = (each.run.get(kind, step, each.variable.id) for each in copy)
    return (each for each in found if each is not None)
