"""Judges what the sides hold before the first step: `start`, `placement` and `replicas`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity.core.arrays import checksum, eps_of, identical, is_float, widened
from parity.core.keys import Key
from parity.core.pieces import Joined, join, selection
from parity.judge import waivers
from parity.judge.constants import BY_CHANCE, NARROW_EPS, SAME_DISTRIBUTION, SAMPLED_ENTRIES, K
from parity.judge.floors import Floor, distance
from parity.judge.ranks import in_words
from parity.judge.step import Expected, Step, judge_step
from parity.judge.summary import first_failure
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.causes import of_start
from parity.subjects.script.judging.updates import own_rounding
from parity.subjects.script.lines import Shape, Tensor
from parity.subjects.script.matching.names import Names, joined
from parity.subjects.script.matching.outputs import Layers
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.readers import Reader
from parity.subjects.script.matching.search import comparable, is_constant
from parity.subjects.script.matching.shards import shards_of
from parity.subjects.script.matching.wholes import Whole
from parity.subjects.script.orders import LOADED
from parity.subjects.script.recording import Rank

_UNINITIALISED = "it was never initialised: look for `to_empty` or `empty` with nothing after it"
_STAGES_ALIKE = (
    "Layers in different stages start with the same values, as their ranks have one seed."
)


def judge_placement(verdict: Verdict, placement: Placement, ranks: Sequence[Rank]) -> None:
    def fact(whole: Whole, problem: str) -> None:
        verdict.fact(whole.key.under("placement"), 0, problem)

    for name, share in placement.lacking.items():
        holders = in_words((s.run.rank for s, _ in placement.parts.get(name, ())), verdict.mesh)
        problem = f"only {share:.0%} of it is held, by {holders}: look for parts that overlap"
        absent = "no rank has a variable with its name or its first values"
        fact(placement.wholes[name], problem if share else absent)
    for whole in placement.placed:
        found = placement.joined(whole, "value", 1)
        fact(whole, found.problem and f"it {found.problem}")
        if whole.role != "buffer" and not found.problem:  # DDP copies buffers as a pass begins
            verdict.compare_copies(whole.key, 0, found, own_rounding(found))
    if patterns := ", ".join(map(repr, ranks[0].steps[1].idle_patterns)):
        problem = f"no variable's whole path matches {patterns}"
        if ranks[0].steps[1].idle_layout:
            verdict.fact(Key.named("placement", "the layout map"), 0, problem)
        else:
            verdict.note(f"In the layout map, {problem}.")


def leave_out_quantised(verdict: Verdict, placement: Placement) -> None:
    """The reference keeps its own, so that `forward` shows what quantising them has done."""
    for whole in list(placement.placed):
        ours, found = placement.wholes.first_value(whole), placement.joined(whole, "value", 1).first
        if is_float(ours) and (found is None or not identical(ours, found)):
            placement.placed.remove(whole)
            verdict.waive(waivers.QUANTISED, 0, _key(whole.name))


@dataclass
class StartJudge:
    verdict: Verdict
    placement: Placement
    redrawn: Callable[[], Rank]
    """The reference with other random numbers. It is run only if some variable differs."""
    stated_eps: float
    """Of `--dtype`, or 0."""
    drawn: set[str] = field(default_factory=set)
    _shards: dict[int, tuple[str, int, int]] = field(default_factory=dict)
    """By the checksum of each drawn shard: what it is, and the checksum of the reference's."""

    def judge(self, ranks: Sequence[Layers]) -> None:
        wholes = self.placement.wholes
        originals: dict[tuple[Shape, int], tuple[Placement, Whole]] = {}
        for owner, whole in sorted(self.placement.with_followers(), key=lambda p: not p[1].trained):
            ours = owner.wholes.first_value(whole)
            original = originals.setdefault((whole.shape, checksum(ours)), (owner, whole))
            if original[1].name in self.drawn and original[1].trained and not whole.trained:
                self._copy(owner, whole, *original)
            else:
                self._variable(owner, whole)
        for name in self.placement.left_out:
            self.verdict.waive(waivers.UNTRAINED, 0, _key(name))
        for line in wholes.survey.tensors("cache", 1):
            if (layer := wholes.names.layers.get(line.of)) is not None:
                theirs = (
                    rank.run.get("cache", 1, own, line.part)
                    for rank in ranks
                    for own, (of, _) in rank.layers.items()
                    if of == line.of
                )
                found = next((a for a in theirs if a is not None and a.shape == line.shape), None)
                self._cache(_key(joined(layer, line.part)), line, found)

    def _variable(self, owner: Placement, whole: Whole) -> None:
        key, ours = _key(whole.name), owner.wholes.first_value(whole)
        found = owner.joined(whole, "value", 1)
        copies = found.copies[:1] if whole.role == "buffer" else found.copies
        if not copies:
            self.verdict.waive(waivers.UNTRAINED, 0, key)
        elif self._compare(key, ours, copies, lambda: whole.read(self.redrawn(), "value", 1)):
            self.drawn.add(whole.name)
            self._drawn(key, ours, found)

    def _copy(self, owner: Placement, whole: Whole, its_owner: Placement, original: Whole) -> None:
        """The reference has copied it from a weight that is drawn, as a teacher from a student."""
        copy, theirs = (
            p.joined(w, "value", 1).first for p, w in ((owner, whole), (its_owner, original))
        )
        same = copy is not None and theirs is not None and np.array_equal(*comparable(copy, theirs))
        problem = (
            f"in the reference it is a copy of {original.name}, and in the candidate it is not"
        )
        self.verdict.fact(_key(whole.name), 0, "" if same else problem)
        self.drawn.add(whole.name)

    def _cache(self, key: Key, line: Tensor, found: np.ndarray | None) -> None:
        """One that is drawn can't be given to the reference, so `forward` will tell."""
        ours = self.placement.wholes.survey.read(line)
        if found is None:
            self.verdict.waive(waivers.UNTRAINED, 0, key)
        elif self._compare(
            key, ours, [found], lambda: self.redrawn().get("cache", 1, *line.place[:2])
        ):
            self._drawn(key, ours, join(found))

    def _compare(
        self,
        key: Key,
        ours: np.ndarray,
        copies: Sequence[np.ndarray],
        redrawn: Callable[[], np.ndarray | None],
    ) -> bool:
        """Returns True if it differs and is drawn at random."""
        verdict, dtype = self.verdict, copies[0].dtype
        if dtype != ours.dtype:
            differs = f"its dtype is {dtype}, and the reference's is {ours.dtype}"
            if is_float(ours) and is_float(copies[0]) and self._is_narrower(dtype, ours.dtype):
                verdict.fact(key, 0, f"{differs}. If that is meant, say --dtype {dtype}")
                return False
            verdict.note(f"The candidate holds in {dtype} what the reference has in {ours.dtype}.")
        pairs = [comparable(ours, each) for each in copies]
        if all(np.array_equal(a, b, equal_nan=is_float(a)) for a, b in pairs):
            verdict.fact(key, 0)
            return False
        if any(is_float(b) and (np.isnan(a) != np.isnan(b)).any() for a, b in pairs):
            side = "in the reference " if np.isnan(pairs[0][0]).any() else ""
            verdict.fact(key, 0, side + _UNINITIALISED)
            return False
        if not (fixed := _not_drawn(ours, redrawn())).all():
            pairs = [(a, np.where(fixed, b, a)) for a, b in pairs]
            if all(np.array_equal(a, b) for a, b in pairs):
                return True
        expected = pairs[0][0]
        found = Joined(tuple(np.asarray(b, expected.dtype) for _, b in pairs))
        floor = _of_computing(expected, min(dtype, ours.dtype, key=lambda each: each.itemsize))
        judge_step(verdict, 0, Expected({key: expected}, {key: floor}), Step({key: found}))
        verdict.rows[-1].sensitivity = None
        if verdict.rows[-1] is first_failure(verdict.rows):
            verdict.diagnosis.append(of_start(verdict.rows[-1], self.placement.wholes))
        return not fixed.all() and verdict.rows[-1].status == "pass"

    def _is_narrower(self, dtype: np.dtype, ours: np.dtype) -> bool:
        return eps_of(dtype) > max(eps_of(ours), self.stated_eps)

    def _drawn(self, key: Key, ours: np.ndarray, found: Joined) -> None:
        problem = next(self._not_drawn_alike(key.name, ours, found), "")
        self.verdict.fact(key, 0, problem)
        if not problem:
            self.verdict.waive(waivers.DRAWN, 0, key)

    def _not_drawn_alike(self, name: str, ours: np.ndarray, found: Joined) -> Iterator[str]:
        yield from filter(None, (_distribution_apart(ours, each) for each in found.copies))
        for index, rank in {place.index: place.rank for place in found.places[::-1]}.items():
            shard, whole = (each[selection(index)] for each in (found.copies[0], ours))
            where = f"{name} on {in_words([rank], self.verdict.mesh)}"
            if index and (problem := _distribution_apart(whole, shard)):
                yield f"on {in_words([rank], self.verdict.mesh)}, {problem}"
            if not is_constant(shard):
                ours_is = checksum(whole)
                other, its, holder = self._shards.setdefault(
                    checksum(shard), (where, ours_is, rank)
                )
                if its != ours_is and self._are_other_stages(rank, holder):
                    self.verdict.note(_STAGES_ALIKE)
                elif its != ours_is:
                    yield (
                        f"{where} has the same values as {other}: shards that are drawn after "
                        "the split need a seed of their own"
                    )

    def _are_other_stages(self, a: int, b: int) -> bool:
        """Layers that follow one another get other gradients, even from equal weights."""
        runs = {each.run.rank: each.run for each in self.placement.cuts}
        is_a_pipeline = any(Reader(runs[each]).is_a_later_stage for each in (a, b))
        return is_a_pipeline and not self._share_a_layer(runs[a], runs[b])

    def _share_a_layer(self, a: Rank, b: Rank) -> bool:
        """A weight that is tied between the first stage and the last is not enough."""
        holders = ({s.run for s, _ in each if s.reached} for each in self.placement.parts.values())
        return sum({a, b} <= each for each in holders) > 1


def left_empty(ranks: Sequence[Rank]) -> Iterator[tuple[Key, str]]:
    """The weights that are trained and don't start finite."""
    for shard in (each for run in ranks for each in shards_of(Names(run)) if each.reached):
        if not np.isfinite(value := shard.first_value()).all():
            yield _key(shard.name), _UNINITIALISED if np.isnan(value).any() else "it is not finite"


def _key(name: str) -> Key:
    return Key.named("start", name)


def _not_drawn(first: np.ndarray, again: np.ndarray | None) -> np.ndarray:
    """A mask of the entries that other random numbers leave as they are, or that are loaded.

    In a tensor that is drawn in part, as a table with new rows is, only whole slices count.
    """
    if again is None or again.shape != first.shape or (again.size > 1 and is_constant(again)):
        return np.ones(first.shape, bool)
    if (same := np.asarray((again == first) | (again == LOADED))).all():
        return same
    fixed = np.zeros(first.shape, bool)
    for axis in range(first.ndim) if first.ndim > 1 else ():
        slices = same.all(tuple(a for a in range(first.ndim) if a != axis), keepdims=True)
        by_chance = same[~np.broadcast_to(slices, same.shape)].mean()
        if by_chance ** (same.size / slices.size) * slices.size < BY_CHANCE:
            fixed |= slices
    return fixed


def _of_computing(value: np.ndarray, dtype: np.dtype) -> Floor:
    """In 16 bits, what was computed more finely may at most round the other way now and then."""
    if not is_float(value):
        return Floor()
    size, eps = distance(value), eps_of(dtype)
    return Floor(size.two * eps / K**2, size.largest * eps / K) if eps > NARROW_EPS else size * eps


def _distribution_apart(ours: np.ndarray, theirs: np.ndarray) -> str:
    """By their spreads, and by the two-sample test of Kolmogorov and Smirnov."""
    rng = np.random.default_rng(0)
    a, b = (
        np.sort(widened(x if x.size <= SAMPLED_ENTRIES else rng.choice(x, SAMPLED_ENTRIES)).real)
        for x in (each.reshape(-1) for each in comparable(ours, theirs))
    )
    if not a.size or not b.size:
        return ""
    both, share = np.concatenate([a, b]), 1 / a.size + 1 / b.size
    below_a, below_b = (np.searchsorted(each, both, "right") / each.size for each in (a, b))
    apart = np.abs(below_a - below_b).max() > SAME_DISTRIBUTION * math.sqrt(share) / 2
    squares = [(each - both.mean()) ** 2 for each in (a, b, both)]
    error = squares[2].std() * math.sqrt(share)
    apart |= abs(squares[0].mean() - squares[1].mean()) > SAME_DISTRIBUTION * error > 0
    if not (apart or (is_constant(b) and b.size > 2 and not is_constant(a))):
        return ""
    return (
        f"it is drawn from another distribution: mean {b.mean():.3g} and deviation {b.std():.3g}, "
        f"where the reference has {a.mean():.3g} and {a.std():.3g}. Look at the initialiser, and "
        "for a fan-in that is taken from a shard's own shape"
    )
