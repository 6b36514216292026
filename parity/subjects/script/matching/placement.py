"""Where each of the candidate's variables lies in the reference's, and their tensors joined."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.core.errors import CaseError
from parity.core.pieces import Joined, Piece, flat_pieces, join, selection
from parity.core.records import WeightPlacement
from parity.core.wording import listed
from parity.subjects.script.lines import Kind, index_from
from parity.subjects.script.matching.attempts import Attempts, Cuts
from parity.subjects.script.matching.names import Names
from parity.subjects.script.matching.rules import Rules
from parity.subjects.script.matching.search import Cut, is_constant
from parity.subjects.script.matching.shards import Shard, shards_of
from parity.subjects.script.matching.wholes import Whole, Wholes
from parity.subjects.script.recording import Rank

Part = tuple[Shard, Cut]


class Placement:
    def __init__(self, wholes: Wholes, shards: Sequence[Shard], cuts: Cuts) -> None:
        self.wholes, self.cuts = wholes, cuts
        self.followers: Placement | None = None
        """Of the models that only follow the trained one, as a moving average does."""
        self.doubt = ""
        """If some cuts are only guessed: the error to give if the sides then differ."""
        self.unplaced = [each for each in shards if each.stepped and each not in cuts]
        parts: dict[str, list[Part]] = defaultdict(list)
        for shard in shards:
            for name, cut in cuts.get(shard, {}).items():
                parts[name].append((shard, cut))
        self.parts = {name: _in_charge(wholes[name], each) for name, each in parts.items()}
        """Those that are trained, if any are. What else a rank holds is a copy, or a leftover."""
        self.copies = {n: [p for p in each if p not in self.parts[n]] for n, each in parts.items()}
        shares = {name: _share(whole, self.parts.get(name, [])) for name, whole in wholes.items()}
        self.lacking = {n: s for n, s in shares.items() if s < 1 and wholes[n].trained}
        """The share that the ranks hold of each trained weight that they don't hold all of."""
        self.left_out = [n for n, s in shares.items() if s < 1 and not wholes[n].trained]
        self.placed = [wholes[name] for name, share in shares.items() if share == 1]

    def on(self, runs: Sequence[Rank]) -> "Placement":
        """Of another run of the same command."""
        cuts = {replace(each, run=runs[each.run.rank]): cut for each, cut in self.cuts.items()}
        moved = Placement(self.wholes, list(cuts), cuts)
        moved.followers = self.followers and self.followers.on(runs)
        return moved

    def with_followers(self) -> list[tuple["Placement", Whole]]:
        owners = [self, self.followers] if self.followers else [self]
        return [(owner, whole) for owner in owners for whole in owner.placed]

    def joined(self, whole: Whole, kind: Kind, step: int) -> Joined:
        """A value or a gradient. A shard with no gradient has zeros, if others have one."""
        found = [(each, _read(each[0], kind, step)) for each in self.parts[whole.name]]
        having = {cut.index for (_, cut), array in found if array is not None}
        dtype = next((array.dtype for _, array in found if array is not None), None)
        pieces = []
        for (shard, cut), array in found:
            if array is None and dtype is not None and cut.index not in having:
                array = np.zeros(shard.shape, dtype)
            pieces += _pieces(whole, shard, cut, array)
        return join(pieces)

    def slot(self, whole: Whole, step: int, name: str, shape: tuple[int, ...]) -> Joined | None:
        """None if the ranks keep no slot of that name, or one whose layout is unknown."""
        pieces = []
        for shard, cut in self.parts[whole.name]:
            if (line := shard.run.find("slot", step, shard.variable.id, name)) is None:
                continue
            array = shard.run.read(line)
            if shape == whole.shape and array.shape == shard.shape:
                pieces += _pieces(whole, shard, cut, array)
            elif (line.whole or array.shape) == shape and not (cut.transposed or cut.is_rearranged):
                index = index_from(line.index)
                pieces.append(Piece(shard.run.rank, array, index, None, line.term, line.factor))
            elif array.size == 1 == math.prod(shape):
                pieces.append(Piece(shard.run.rank, array.reshape(shape)))
            else:
                return None
        return join(pieces) if pieces else None

    def plan(self) -> list[WeightPlacement]:
        found = []
        for whole in (each for each in self.placed if each.role != "buffer"):
            cuts = [cut for _, cut in self.parts[whole.name]]
            shapes = [tuple(map(len, c.index)) if c.index else whole.shape for c in cuts]
            if len({shard.run.rank for shard, _ in self.parts[whole.name]}) == 1:
                shapes = [whole.shape]  # in several variables, perhaps, but all on one rank
            split = any(math.prod(each) < whole.size for each in shapes)
            found.append(
                WeightPlacement(
                    name=whole.name,
                    shape=whole.shape,
                    state="split" if split else "replicated",
                    local_shapes=shapes,
                    only_declared=split,
                )
            )
        return found

    def objections(self) -> Iterator[str]:
        """Why nothing can be judged. A weight that the ranks hold a part of is a fault instead."""
        if self.unplaced:
            first = self.unplaced[0]
            names = listed(list(dict.fromkeys(each.name for each in self.unplaced)))
            whole = self.wholes.named(*first.names, *first.paths)
            theirs = f"its shape is {whole.shape}" if whole else "there is none of that name"
            yield (
                f"The candidate's {names} can't be placed. Rank {first.run.rank} holds "
                f"{first.shape} of {first.name}, and in the reference {theirs}; no runtime says "
                "where it lies, and its first values are not among the reference's. Cut it from "
                "weights that are seeded as the reference's are, or give a rule with --layout."
            )
        # With every shard placed, a weight whose values are nowhere is missing: that is a fault.
        absent = [self.wholes[name] for name, share in self.lacking.items() if not share]
        if absent and (
            self.unplaced or all(is_constant(self.wholes.first_value(w)) for w in absent)
        ):
            names = listed([each.name for each in absent])
            yield (
                f"The reference's {names} can't be placed: no rank has a variable with "
                "that name or those first values."
            )


def place(wholes: Wholes, ranks: Sequence[Rank], rules: Rules) -> Placement:
    by_rank = [shards_of(Names(each, wholes.are_followers)) for each in ranks]
    shards, tried = [each for rank in by_rank for each in rank], []
    is_untrained = wholes.are_followers or wholes.survey.steps[1].infers
    if not wholes.are_followers and (unused := rules.unused(list(wholes))):
        raise CaseError(f"--layout's pattern {unused[0]!r} matches no weight of the reference")
    for cuts in Attempts(wholes, by_rank, rules):
        tried.append(placement := Placement(wholes, shards, cuts))
        if not (placement.unplaced or placement.lacking or (is_untrained and placement.left_out)):
            return placement
    if is_untrained:
        return max(tried, key=lambda each: len(each.placed))
    best = min(tried, key=lambda p: (any(p.objections()), len(p.unplaced) + len(p.lacking)))
    if not (objection := next(best.objections(), None)):
        return best
    with contextlib.suppress(CaseError):  # the guess does not fit
        guess = Placement(wholes, shards, next(iter(Attempts(wholes, by_rank, rules.guessing()))))
        if not (guess.unplaced or guess.lacking):
            guess.doubt = objection
            return guess
    raise CaseError(objection)


def _in_charge(whole: Whole, parts: Sequence[Part]) -> list[Part]:
    stepped = [each for each in parts if each[0].stepped]
    for chosen in (stepped, [each for each in parts if each[0].reached]):
        if _share(whole, chosen) == 1:
            return chosen
    # A shard that no token reached is as much in charge as the others; a whole leftover is not.
    shards = [each for each in parts if each[1].index]
    if any(each[0].reached for each in shards):
        taken = {cut.index for _, cut in stepped}
        return stepped + [each for each in shards if each[1].index not in taken]
    return [each for each in parts if not each[1].index] or shards


def _share(whole: Whole, parts: Sequence[Part]) -> float:
    if any(cut.index is None for _, cut in parts) or (parts and not whole.size):
        return 1.0
    held = np.zeros(whole.shape, bool)
    for _, cut in parts:
        (held.reshape(-1) if cut.flat else held)[selection(cut.index)] = True
    return float(held.mean()) if parts else 0.0


def _read(shard: Shard, kind: Kind, step: int) -> np.ndarray | None:
    if (line := shard.run.find(kind, step, shard.variable.id)) is None:
        return None
    array = shard.run.read(line)
    return array if line.factor == 1 else np.asarray(array * line.factor, array.dtype)


def _pieces(whole: Whole, shard: Shard, cut: Cut, array: np.ndarray | None) -> list[Piece]:
    rank = shard.run.rank
    if array is None or array.size != math.prod(shard.shape):
        return [Piece(rank, array, None if cut.flat else cut.index)]  # it fails on its shape
    taken = cut.take(array.reshape(shard.shape), whole.shape)
    if cut.flat and cut.index:
        return flat_pieces(rank, taken, cut.index[0][0], whole.shape)
    return [Piece(rank, taken, cut.index)]
