"""Which of the whole model's variables and layers each rank of the reference has."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity.core.errors import CaseError
from parity.core.wording import listed
from parity.subjects.script.joining.by_hand import Axes, end_to_end, not_placed
from parity.subjects.script.joining.holders import Held, Holder, Parts, held_by, ranks_by_part
from parity.subjects.script.joining.stages import stages_of
from parity.subjects.script.lines import Layer, Name, Shape, Variable
from parity.subjects.script.matching.names import Names, is_under, joined, parent
from parity.subjects.script.recording import Rank


@dataclass(eq=False)
class Spread:
    """One whole variable. Its parts lie end to end along `axis`."""

    variable: Variable
    held: Held
    parts: Parts
    axis: int = 0
    shape: Shape = field(init=False)

    def __post_init__(self) -> None:
        blocks = [part[0][0].block for part in self.parts]
        self.shape = end_to_end(blocks, self.axis) or blocks[0]

    def block(self, whole: np.ndarray, number: int) -> np.ndarray:
        """A view of one part."""
        if len(self.parts) == 1:
            return whole
        ends = np.cumsum([part[0][0].block[self.axis] for part in self.parts])
        return np.split(whole, ends[:-1], self.axis)[number]

    def holders(self) -> Iterator[tuple[int, Holder]]:
        """With the number of its part. Also those that no optimizer steps, as a copy in 16 bits."""
        ranks = ranks_by_part(self.parts)
        for each in self.held.holders:
            for number, part in enumerate(self.parts):
                is_its = len(ranks) == 1 or each.run.rank in ranks[number]
                if is_its and each.block == part[0][0].block:
                    yield number, each


class Layout:
    """Learnt from one run. In every other, a rank's variables and layers have the same numbers."""

    def __init__(
        self,
        ranks: Sequence[Rank],
        candidate: Sequence[Rank] | None = None,
        rules: Mapping[str, Sequence[str | None]] | None = None,
    ) -> None:
        """Until the `candidate` has run, the first part of what is cut by hand stands for all."""
        self.ranks, self.stages, self.is_final = ranks, stages_of(ranks), candidate is not None
        self.spreads: list[Spread] = []
        self.notes: list[str] = []
        by_stage = _by_stage(ranks, self.stages)
        self._is_renumbered = _is_renumbered(by_stage)
        groups = by_stage if self._is_renumbered else [held_by(ranks, self.stages)]
        everything = [held for group in groups for held in group.values()]
        theirs = _by_stage(candidate, stages_of(candidate)) if candidate else []
        axes = Axes(everything, theirs, rules or {})
        in_use = {(run.rank, key) for run in ranks for key in _in_use(run)}
        for held in everything:
            if any((each.run.rank, each.variable.id) in in_use for each in held.holders):
                self._add(held, axes)
        if cut := [each.held.name[1] for each in self.spreads if len(each.parts) > 1]:
            self.notes.append(
                f"No runtime says how the reference's {listed(cut)} lie on its ranks. Their shards "
                "were put end to end, in the order of the ranks."
            )
        self.variables = {
            (holder.run.rank, holder.variable.id): each.variable.id
            for each in self.spreads
            for holder in each.held.holders
        }
        """By a rank and its own number, as `layers` is."""
        self.layers: dict[tuple[int, int], int] = {}
        lines: dict[Name, Layer] = {}
        for run in ranks:
            for key, own in run.layers.items():
                names = self._names(run.rank, own)
                line = lines.setdefault(names[0], Layer(id=len(lines), names=names))
                self.layers[run.rank, key] = line.id
        self.layer_lines = list(lines.values())

    def stage_of(self, rank: int) -> int:
        return next(number for number, each in enumerate(self.stages) if rank in each)

    def _add(self, held: Held, axes: Axes) -> None:
        if not held.copies:
            raise CaseError(
                f"The reference can't be put together: no rank has some part of {held.name[1]}."
            )
        first, parts, axis = held.copies[0][0], held.parts, 0
        if len(parts) > 1 and not self.is_final:
            parts = parts[:1]
        elif len(parts) > 1 and (found := axes.of(held)) is not None:
            axis = found
        elif len(parts) > 1 and held.is_constant and len({p[0][0].block for p in parts}) == 1:
            parts = [held.copies]  # replicas, whose gradients may differ only by rounding
        elif len(parts) > 1 and first.variable.role == "buffer":
            self.notes.append(f"Left out: {held.name[1]}, which differs on the reference's ranks.")
            return
        elif len(parts) > 1:
            raise not_placed(held)
        names = self._names(first.run.rank, first.variable.names)
        variable = Variable(id=len(self.spreads), names=names, role=first.variable.role)
        self.spreads.append(Spread(variable, held, parts, axis))

    def _names(self, rank: int, names: Sequence[Name]) -> list[Name]:
        prefix = f"stage{self.stage_of(rank)}" * self._is_renumbered
        return [(model, joined(prefix, path)) for model, path in names]


def _in_use(run: Rank) -> list[int]:
    """The variables of the models that it calls or updates, and not what a script has left over."""
    followers = Names(run, followers=True)
    return [*Names(run).variables, *(() if followers.is_empty else followers.variables)]


def _by_stage(ranks: Sequence[Rank], stages: Sequence[list[int]]) -> list[dict[Name, Held]]:
    return [held_by([ranks[rank] for rank in stage], [stage]) for stage in stages]


def _is_renumbered(by_stage: Sequence[Mapping[Name, Held]]) -> bool:
    """Two stages have different layers of one name, as where each counts its own from 0."""
    trained = [
        {name: each for name, each in stage.items() if each.is_trained} for stage in by_stage
    ]
    for ours, theirs in itertools.permutations(trained, 2):
        for (model, path), held in ours.items():
            if other := theirs.get((model, path)):
                if not np.array_equal(_first_value(held), _first_value(other)):
                    return True
            elif parent(path) and any(m == model and is_under(p, parent(path)) for m, p in theirs):
                return True
    return False


def _first_value(held: Held) -> np.ndarray:
    first = held.holders[0]
    return np.asarray(first.run.get("value", 1, first.variable.id))
