"""Which of a run's ranks make up each stage of a pipeline."""

from collections.abc import Hashable, Sequence

from parity.core.arrays import checksum
from parity.subjects.script.matching.rows import inputs_by_pass
from parity.subjects.script.recording import Rank


def stages_of(ranks: Sequence[Rank]) -> list[list[int]]:
    """The first has those that are given data. Without a pipeline it is the only one."""
    first = [each.rank for each in ranks if _is_given_data(each)]
    if len(first) in (0, len(ranks)):
        return [[each.rank for each in ranks]]
    later: list[tuple[list[int], set[Hashable]]] = []
    for run in (each for each in ranks if each.rank not in first):
        members, marks = [run.rank], _marks(run)
        for other in [each for each in later if each[1] & marks]:
            later.remove(other)
            members, marks = members + other[0], marks | other[1]
        later.append((members, marks))
    return [first, *sorted(sorted(members) for members, _ in later)]


def _is_given_data(run: Rank) -> bool:
    inputs = next(iter(inputs_by_pass(run, 1).values()), [])
    return bool(inputs) and not any(each.tracked for each in inputs)


def _marks(run: Rank) -> set[Hashable]:
    """Ranks of one stage have the same inputs, or the same weights, or declared parts of them."""
    reached = [run.variables[each] for each in run.steps[1].reached]
    names = tuple(tuple(each.names) for each in reached)
    values = (run.get("value", 1, each.id) for each in reached if not each.whole)
    marks: set[Hashable] = {(names, *(checksum(each) for each in values if each is not None))}
    if inputs := [each for each in run.tensors("input", 1) if each.tracked]:
        marks.add(tuple(checksum(run.read(each)) for each in inputs))
    return marks
