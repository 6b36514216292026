"""Two ways to tell which of the reference's tensors each shard is of: by name, and by value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from parity.core.arrays import is_float
from parity.subjects.script.matching import search
from parity.subjects.script.matching.alike import place_alike
from parity.subjects.script.matching.names import Renaming, joined, leaf, parent
from parity.subjects.script.matching.rules import Rules
from parity.subjects.script.matching.search import Cut, comparable, flat_cut, is_constant
from parity.subjects.script.matching.shards import Shard
from parity.subjects.script.matching.wholes import Whole, Wholes

Cuts = dict[Shard, dict[str, Cut]]
"""For each shard that is placed, the tensors of the reference that it has a part of."""


class Attempts:
    def __init__(self, wholes: Wholes, ranks: Sequence[Sequence[Shard]], rules: Rules) -> None:
        self._wholes, self._ranks, self._rules = wholes, ranks, rules
        self._shards = [each for rank in ranks for each in rank]
        self._order = {name: number for number, name in enumerate(wholes)}

    def __iter__(self) -> Iterator[Cuts]:
        """The likeliest first. Names mislead where stages or experts are numbered anew, and values
        where the sides draw them from one stream in another order."""
        yield self._by_name(with_values=True)
        yield self._by_name(with_values=False)
        yield self._by_value(with_names=True)
        yield self._by_value(with_names=False)

    def _by_name(self, with_values: bool) -> Cuts:
        cuts: Cuts = {}
        named = {each: self._wholes.named(*each.names, *each.paths) for each in self._shards}
        for shard, whole in named.items():
            if not whole or shard.constant:
                continue
            cut = shard.declared_in(whole)
            by_value = with_values and not (self._rules.guesses and shard.name in self._drawn_apart)
            if by_value and (found := self._search(shard, whole)):
                # Values that one stream has put in other places match only in part.
                cut = cut if self._rules.guesses and found.source else found
            if cut := cut or self._by_rule(shard, whole):
                cuts[shard] = {whole.name: cut}
        for shard, whole in named.items():
            if whole and shard not in cuts and (cut := self._cut_of_constant(shard, whole, cuts)):
                cuts[shard] = {whole.name: cut}
        return cuts

    def _by_value(self, with_names: bool) -> Cuts:
        cuts: Cuts = {}
        for shard, found in self._found.items():
            sources = [each.source for each in found.values()]
            fused = None not in sources and len(set(sources)) == len(sources)
            if len(found) == 1 or (found and fused):
                cuts[shard] = self._with_flat_neighbours(shard, found)
        for rank in self._ranks:
            self._beside_their_weights(rank, cuts)
            if with_names:
                renaming = Renaming((s.name, n) for s in rank if s.paths for n in cuts.get(s, ()))
                for shard in rank:
                    name = renaming.of_variable(shard.name)
                    whole = self._wholes.named(name) if name else None
                    if (
                        shard not in cuts
                        and whole
                        and (cut := self._option(shard, whole, cuts, True))
                    ):
                        cuts[shard] = {whole.name: cut}
            if len(self._ranks) == 1:
                place_alike(self._wholes, rank, cuts)
            self._in_order([each for each in rank if each.paths], cuts)
            self._in_order([each for each in rank if not each.paths], cuts)
        return cuts

    @cached_property
    def _found(self) -> dict[Shard, dict[str, Cut]]:
        """Every tensor in which a shard's values are. Layers that were copied have the same."""
        shards = [each for each in self._shards if not each.constant]
        wholes = [each for each in self._wholes.values() if each.name not in self._constants]
        ours = [search.samples(each.first_value()) for each in shards]
        theirs = [search.samples(self._wholes.first_value(each)) for each in wholes]
        floats = [each.dtype for each in ours + theirs if is_float(each)]
        narrow = min(floats, key=lambda each: each.itemsize, default=np.dtype(np.float32))

        def holders(array: np.ndarray, samples: list[np.ndarray]) -> set[int]:
            owners = np.repeat(np.arange(len(samples)), [len(each) for each in samples])
            wanted = np.concatenate([each.astype(narrow).astype("f4") for each in samples])
            values = np.sort(array.astype(narrow).astype("f4"), axis=None)
            nearest = values[np.searchsorted(values, wanted).clip(max=len(values) - 1)]
            return set(owners[(nearest == wanted) & (wanted != 0)].tolist())

        pairs = set()
        for at, whole in enumerate(wholes if shards else ()):
            pairs |= {(each, at) for each in holders(self._wholes.first_value(whole), ours)}
        for at, shard in enumerate(shards if wholes else ()):
            pairs |= {(at, each) for each in holders(shard.first_value(), theirs)}
        found: dict[Shard, dict[str, Cut]] = {each: {} for each in shards}
        for shard, whole in ((shards[a], wholes[b]) for a, b in sorted(pairs)):
            if self._same_kind(shard, whole) and (cut := self._search(shard, whole)):
                found[shard][whole.name] = cut
        return found

    @cached_property
    def _constants(self) -> dict[str, np.ndarray]:
        values = ((name, self._wholes.first_value(each)) for name, each in self._wholes.items())
        return {
            name: each.reshape(-1)[:1].copy()
            for name, each in values
            if is_constant(each) and each.size != 1
        }

    @cached_property
    def _drawn_apart(self) -> set[str]:
        """The names of which some shard has values of its own. With a seed for each rank, the
        others may still have drawn what a rank of the reference has."""
        found = set()
        for shard in (each for each in self._shards if not each.constant):
            whole = self._wholes.named(*shard.names, *shard.paths)
            values = whole and comparable(shard.first_value(), self._wholes.first_value(whole))
            if not values or not np.isin(*values).all():
                found.add(shard.name)
        return found

    def _search(self, shard: Shard, whole: Whole) -> Cut | None:
        local, value = shard.first_value(), self._wholes.first_value(whole)
        if (cut := shard.declared_in(whole)) and cut.fits(local, value):
            return cut
        # Trust the runtime's offsets for a flat shard: don't search for it by value.
        return None if cut and cut.flat else search.find(local, value)

    def _same_kind(self, shard: Shard, whole: Whole) -> bool:
        return (shard.variable.role == "buffer") == (whole.role == "buffer")

    def _by_rule(self, shard: Shard, whole: Whole) -> Cut | None:
        if self._rules.guesses and not shard.constant and shard.name not in self._drawn_apart:
            return None  # it is cut from this one, in a way that is unknown
        shapes = {each.run.rank: each.shape for each in self._shards if each.name == shard.name}
        return self._rules.cut(whole.name, whole.shape, shard.run.rank, shapes)

    def _cut_of_constant(self, shard: Shard, whole: Whole, cuts: Cuts) -> Cut | None:
        """A bias of zeros is cut as the weight beside it is, or as all others of its length are."""
        declared = shard.declared_in(whole)
        if len(shard.shape) != 1 or len(whole.shape) != 1 or not shard.constant:
            return declared or self._by_rule(shard, whole)
        near, far = set[Cut](), set[Cut]()
        for other in self._ranks[shard.run.rank]:
            for name, cut in cuts.get(other, {}).items():
                theirs = self._wholes[name]
                if not cut.index or cut.flat or (declared and cut == other.declared_in(theirs)):
                    continue
                if cut.is_rearranged:
                    continue
                local = (other.shape[::-1] if cut.transposed else other.shape)[-len(cut.index) :]
                for axis, size in enumerate(local if len(local) == len(cut.index) else ()):
                    if (size, theirs.shape[axis]) == (*shard.shape, *whole.shape):
                        source = cut.source and (cut.source[axis - len(local)],)
                        beside = parent(other.name) == parent(shard.name)
                        (near if beside else far).add(Cut((cut.index[axis],), source))
        if declared:  # whole, unless the rows of its weight have been put in another order
            near = {each for each in near if each.index != (range(whole.size),)}
            return near.pop() if len(near) == 1 else declared
        if len(near) == 1:
            return near.pop()
        return self._by_rule(shard, whole) or (far.pop() if len(far) == 1 else None)

    def _option(self, shard: Shard, whole: Whole, cuts: Cuts, named: bool = False) -> Cut | None:
        """Its cut, if the shard could be of this tensor. A name outweighs other values."""
        if not self._same_kind(shard, whole):
            return None
        if not shard.constant:
            found = self._found[shard]
            if found or not named:
                return found.get(whole.name)
            return shard.declared_in(whole) or self._by_rule(shard, whole)
        constant, first = self._constants.get(whole.name), shard.first_value().reshape(-1)[:1]
        if named or (constant is not None and np.array_equal(*comparable(first, constant))):
            return self._cut_of_constant(shard, whole, cuts)
        return None

    def _beside_their_weights(self, rank: Sequence[Shard], cuts: Cuts) -> None:
        """The constant bias of a weight that fuses several is fused from theirs."""
        fused = {parent(each.name): each for each in rank if len(cuts.get(each, ())) > 1}
        for shard in rank:
            if shard in cuts or len(shard.shape) != 1 or parent(shard.name) not in fused:
                continue
            parts = {}
            weight = fused[parent(shard.name)]
            for name, cut in cuts[weight].items():
                if cut.is_rearranged:
                    continue
                whole = self._wholes.named(joined(parent(name), leaf(shard.name)))
                index = cut.index or tuple(map(range, self._wholes[name].shape))
                if whole and whole.name in self._constants and cut.source and not cut.flat:
                    sizes = weight.shape[::-1] if cut.transposed else weight.shape
                    axis = int(np.argmin(np.divide([len(each) for each in cut.source], sizes)))
                    if len(index) == len(cut.source) and max(index[axis]) < whole.size:
                        parts[whole.name] = Cut((index[axis],), (cut.source[axis],))
            if parts:
                cuts[shard] = parts

    def _in_order(self, rank: Sequence[Shard], cuts: Cuts) -> None:
        """Shards whose values fit several tensors are taken to come in the reference's order."""
        wholes, own = list(self._wholes.values()), {n for s in rank for n in cuts.get(s, ())}
        claimed = defaultdict(set)
        for parts in cuts.values():
            for name, cut in parts.items():
                claimed[name].add(cut.index)

        def place(shard: Shard, among: Sequence[Whole], new: bool = False) -> None:
            alike = [each for each in among if leaf(each.name) == leaf(shard.name)]
            for whole in alike + [each for each in among if each not in alike]:
                cut = None if whole.name in own else self._option(shard, whole, cuts)
                if cut and not (new and cut.index in claimed[whole.name]):
                    cuts[shard] = {whole.name: cut}
                    own.add(whole.name)
                    return

        for role in (True, False):
            shards = [each for each in rank if (each.variable.role == "buffer") != role]
            # A tied weight is in two places, so it tells nothing of its neighbours'.
            tied = [s for s in shards if any(self._wholes[n].aliases[1:] for n in cuts.get(s, ()))]
            shards = [each for each in shards if each not in tied]
            if shards and not any(each in cuts for each in shards):
                place(shards[0], wholes, new=True)
                if shards[0] not in cuts:
                    place(shards[0], wholes)
            for backward in (False, True):
                last = None
                for shard in reversed(shards) if backward else shards:
                    if shard not in cuts and last is not None:
                        place(shard, wholes[:last][::-1] if backward else wholes[last + 1 :])
                    if shard in cuts:
                        last = (min if backward else max)(self._order[n] for n in cuts[shard])

    def _with_flat_neighbours(self, shard: Shard, found: dict[str, Cut]) -> dict[str, Cut]:
        """A flat buffer also holds constants and scraps, which only their neighbours can place."""
        if len(shard.shape) != 1 or not any(each.flat or each.source for each in found.values()):
            return dict(found)
        local = shard.first_value()
        weights = [each for each in self._wholes.values() if each.role == "weight"]
        parts = {}
        for name, cut in found.items():
            source, index = (
                each[0] if each else range(size)
                for each, size in ((cut.source, local.size), (cut.index, self._wholes[name].size))
            )
            if cut.is_rearranged or not (isinstance(source, range) and isinstance(index, range)):
                return dict(found)
            parts[name] = flat_cut(source.start, index.start, len(source))
        for name, cut in list(parts.items()):
            assert cut.source and cut.index
            at = next((n for n, each in enumerate(weights) if each.name == name), len(weights))
            origin = cut.source[0][0] - cut.index[0][0]
            for way in (weights[at + 1 :], weights[:at][::-1]):
                forward = bool(way) and way[0] in weights[at + 1 :]
                edge = origin + self._wholes[name].size if forward else origin
                for whole in way:
                    start = edge if forward else edge - whole.size
                    low, high = max(start, 0), min(start + whole.size, local.size)
                    new = flat_cut(low, low - start, high - low)
                    if low >= high or whole.name in parts:
                        break
                    if not new.fits(local, self._wholes.first_value(whole)):
                        break
                    parts[whole.name], edge = new, start + whole.size if forward else start
        return parts
