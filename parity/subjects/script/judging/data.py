"""The part of `data` that judges the candidate by itself: how it deals out its rows."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from parity.core.arrays import identical
from parity.core.keys import Key
from parity.core.wording import count
from parity.judge import ranks as wording
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.outputs import ROWS
from parity.subjects.script.lines import Kind
from parity.subjects.script.matching.names import Names, is_under
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.readers import NEARLY_ALL, Reader, Side, shared_rows
from parity.subjects.script.matching.shards import Shard
from parity.subjects.script.recording import Rank
from parity.subjects.script.sources import Epoch

EPOCH = Key("data", "the sampler's epoch", "", "input")
NEXT_EPOCH = Key("data", "the order of the next epoch", "", "input")
MODEL_AXIS = Key("data", "the rows along a model axis", "", "input")
PARTS = Key("data", "the ranks' parts of the data", "", "input")
_LOST_AT_EDGES = 0.2
"""The share of rows that cutting a data set into parts may lose, as where rows are windows."""
_LEAST_TO_COMPARE = 8
"""Fewer indices may come in the same order by chance."""


def judge_same_work(verdict: Verdict, side: Side) -> None:
    """Ranks that have the same rows must divide the work on them in some other way."""
    for _, group in itertools.groupby(sorted(side.first_stage, key=_inputs), _inputs):
        first, *others = group
        if not any(first.inputs) or _is_made_up(first):
            continue
        if twins := [each.rank for each in others if _do_the_same(first.run, each.run)]:
            who = wording.in_words([first.rank, *twins], verdict.mesh)
            verdict.fact(ROWS, 1, f"{who} get the same rows, and do the same work on them")
            return


def judge_epochs(verdict: Verdict, reference: Side, candidate: Side, one_data_set: bool) -> None:
    """With `one_data_set`, an index has been seen to mean the same row on every rank."""
    for ours, theirs in _first_epochs(reference, candidate):
        epochs = [*ours, *theirs.values()]
        if len(theirs) < 2 or not all(each.is_whole for each in epochs):
            continue
        problem = "; ".join(_dealing(verdict, ours, theirs))
        is_dealt_beforehand = len({each.size for each in epochs}) > 1
        if one_data_set or is_dealt_beforehand or (problem and _deal_numbers(ours[0], theirs)):
            verdict.fact(EPOCH, 1, problem)
        elif problem and ours[0].size != ours[0].whole_size:
            verdict.note(
                f"Each rank has drawn its own subset of the data, so {problem}. Give the split a "
                "generator that is seeded alike on all ranks."
            )


def judge_own_data_sets(verdict: Verdict, reference: Side, candidate: Side) -> None:
    """Where each rank has a stream or a part of the data, whose indices tell nothing."""
    ours, theirs = (
        [each.trained_epochs(0)[0][1].size or 0 for each in side.loading]
        for side in (reference, candidate)
    )
    if not (ours and theirs) or (ours[0] and set(ours) == set(theirs)):
        return
    problem, whole = "", ours[0]
    are_parts = len(ours) == 1 and max(theirs) < NEARLY_ALL * whole
    if shared := shared_rows(reference, candidate):
        who = wording.in_words(set().union(*shared), verdict.mesh)
        problem = f"{who} have {count(len(shared), 'row')} in common"
    elif are_parts and not math.isclose(sum(theirs), whole, rel_tol=_LOST_AT_EDGES):
        problem = f"the ranks' data sets have {sum(theirs)} rows in all, the reference's {whole}"
    verdict.fact(PARTS, 1, problem)


def judge_next_epoch(
    verdict: Verdict, reference: Side, candidate: Side, cut_short: Callable[[int], Side | None]
) -> None:
    """`cut_short` runs the candidate with epochs of so many batches."""
    for number, (ours, theirs) in enumerate(_first_epochs(reference, candidate)):
        epoch = next(iter(theirs.values()))
        if not _is_shuffled(epoch) or (epoch.epoch_is_set is None and not ours[0].reorders):
            continue
        side: Side | None = candidate
        if len(candidate.loading[0].trained_epochs(number)) < 2:
            if epoch.reorders or epoch.epoch_is_set:
                continue
            side = cut_short(sum(each.step == 1 for each in epoch.batches))
        epochs = side.loading[0].trained_epochs(number) if side and side.loading else []
        if len(epochs) > 1:
            first, second = (_flat(each) for _, each in epochs[:2])
            size = min(len(first), len(second))
            is_same = size >= _LEAST_TO_COMPARE and first[:size] == second[:size]
            problem = "it is the first epoch's again"
            if epoch.epoch_is_set is not None:
                problem += ". Call the sampler's set_epoch with each epoch's number"
            verdict.fact(NEXT_EPOCH, 1, problem * is_same)


def judge_model_axis(verdict: Verdict, placement: Placement, side: Side) -> None:
    """Once an output has failed: ranks that add up one layer's result must have the same rows.

    Other rows are no fault in themselves, since experts and a split sequence exchange theirs.
    """
    parts = {each.rank: side.part_of(each) for each in side.first_stage}
    for name, pieces in placement.parts.items():
        held = [(s, cut) for s, cut in pieces if s.run.rank in parts and cut.index and not cut.flat]
        by_part: dict[int, set[object]] = {}
        for shard, cut in (each for each in held if not each[0].variable.gathered):
            by_part.setdefault(parts[shard.run.rank], set()).add(cut.index)
        if len({frozenset(each) for each in by_part.values()}) < 2:
            continue
        for (a, _), (b, _) in itertools.combinations(held, 2):
            if parts[a.run.rank] != parts[b.run.rank] and _share_a_result(a, b):
                who = wording.in_words([a.run.rank, b.run.rank], verdict.mesh)
                problem = f"{who} each hold a part of {name}, and are given different rows"
                return verdict.fact(MODEL_AXIS, 1, problem)


def _share_a_result(a: Shard, b: Shard) -> bool:
    layers = Names(a.run).layers
    around = (t for t in a.run.tensors("output", 1) if is_under(a.name, layers.get(t.of, "?")))
    pairs = ((line, b.run.like(line)) for line in around)
    return any(theirs and identical(a.run.read(ours), b.run.read(theirs)) for ours, theirs in pairs)


def _inputs(reader: Reader) -> tuple[tuple[int, ...], ...]:
    return reader.inputs


def _is_made_up(reader: Reader) -> bool:
    """A demo's random tensors, or its one batch, are no data set that could be dealt out."""
    if reader.loaders:
        return False
    firsts = [lines[0] for lines in reader.passes(1).values()]
    shapes = {tuple(each.shape) for draws in reader.sources.draws.values() for each in draws}
    is_drawn = any(each.shape in shapes for each in firsts)
    return is_drawn or len(set(reader.inputs)) == 1


def _do_the_same(a: Rank, b: Rank) -> bool:
    def same(kind: Kind, of: Callable[[int], bool]) -> bool:
        ours, theirs = ([t for t in run.tensors(kind, 1) if of(t.of)] for run in (a, b))
        return [t.place for t in ours] == [t.place for t in theirs] and all(
            identical(a.read(one), b.read(other)) for one, other in zip(ours, theirs, strict=True)
        )

    def computes_with(key: int) -> bool:
        """ZeRO's master weights are flat shards, which no layer reads."""
        variable = a.variables.get(key)
        return variable is None or not (variable.gathered or variable.start is not None)

    alike = a.layers == b.layers and same("value", computes_with)
    return alike and same("output", lambda _: True) and same("loss", lambda _: True)


def _first_epochs(
    reference: Side, candidate: Side
) -> Iterator[tuple[list[Epoch], dict[int, Epoch]]]:
    """For each data set, the first epoch of each of the reference's and the candidate's ranks."""
    readers = [*reference.loading, *candidate.loading]
    if reference.loading and candidate.loading and len({len(r.loaders) for r in readers}) == 1:
        for number in range(len(readers[0].loaders)):
            ours = [each.trained_epochs(number)[0][1] for each in reference.loading]
            theirs = {each.rank: each.trained_epochs(number)[0][1] for each in candidate.loading}
            epochs = [*ours, *theirs.values()]
            if len({each.whole_size for each in epochs}) == 1 and all(map(_flat, epochs)):
                yield ours, theirs


def _dealing(verdict: Verdict, ours: Sequence[Epoch], theirs: dict[int, Epoch]) -> Iterator[str]:
    size, wanted = ours[0].size or 0, Counter(at for each in ours for at in _flat(each))
    uses = Counter(at for each in theirs.values() for at in _flat(each))
    batch = sum(max(map(len, each.order)) for each in theirs.values())
    spare = sum(max(map(len, each.order)) for each in ours)
    if wanted.total() - len(wanted) >= len(ours) or len(wanted) <= size - spare - len(ours):
        return  # the reference samples, and makes no round of the data set
    lost, repeated = len(wanted) - len(uses), uses.total() - len(uses)
    # A sampler evens out the ranks' last batches, either by dropping rows or by repeating some.
    before_the_last = Counter(at for each in theirs.values() for b in each.order[:-1] for at in b)
    is_padding = len(uses) == size and repeated < batch and max(before_the_last.values() or [1]) < 2
    if repeated and not is_padding:
        shared = {at for at, times in uses.items() if times > 1}
        who = [rank for rank, each in theirs.items() if shared.intersection(_flat(each))]
        yield (
            f"{len(shared)} of the data set's {count(size, 'row')} come more than once, on "
            f"{wording.in_words(who, verdict.mesh)}"
        )
    elif repeated:
        verdict.note(f"Each epoch repeats {count(repeated, 'row')}, to even out the last batches.")
    if lost >= batch or (lost > 0 and repeated):
        yield f"{size - len(uses)} of the data set's {count(size, 'row')} reach no rank"


def _deal_numbers(ours: Epoch, theirs: dict[int, Epoch]) -> bool:
    """Each rank takes only a share of the indices, so they are meant to be dealt out."""
    shares = (len(set(_flat(each))) / (each.size or 1) for each in theirs.values())
    return ours.size == ours.whole_size and max(shares) < NEARLY_ALL


def _flat(epoch: Epoch) -> list[int]:
    return list(itertools.chain(*epoch.order))


def _is_shuffled(epoch: Epoch) -> bool:
    order = _flat(epoch)
    return order not in (sorted(order), sorted(order, reverse=True))
