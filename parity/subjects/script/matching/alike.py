"""Places the variables of a port that start alike, as biases of zeros and scales of ones do.

Neither their values nor their names tell them apart. A wrong choice hides nothing, since each is
then judged against the gradient of the one that it was taken for.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from parity.core.pieces import Index
from parity.subjects.script.matching.names import Names, is_under, parent
from parity.subjects.script.matching.search import Cut, is_constant
from parity.subjects.script.matching.shards import Shard
from parity.subjects.script.matching.wholes import Whole, Wholes


def place_alike(wholes: Wholes, shards: Sequence[Shard], cuts: dict[Shard, dict[str, Cut]]) -> None:
    """Adds to `cuts`. `shards` are those of a candidate with one rank."""
    theirs: dict[Hashable, list[Whole]] = defaultdict(list)
    for whole in wholes.values():
        if whole.size > 1 and is_constant(value := wholes.first_value(whole)):
            theirs[whole.role == "buffer", float(value.flat[0].real)].append(whole)
    ours: dict[Hashable, list[Shard]] = defaultdict(list)
    for shard in (each for each in shards if each.constant and each not in cuts):
        start = float(shard.first_value().flat[0].real)
        ours[shard.variable.role == "buffer", start].append(shard)
    for kind, alike in ours.items():
        for shard in alike:
            weights = [s for s in cuts if not s.constant and parent(s.name) == parent(shard.name)]
            if len(weights) == 1 and (
                parts := _as_its_weight(shard, cuts[weights[0]], theirs[kind])
            ):
                cuts[shard] = parts
        taken = {name for each in cuts.values() for name in each}
        left = [each for each in theirs[kind] if each.name not in taken]
        cuts |= _as_they_are_called([s for s in alike if s not in cuts], left, wholes.names)


def _as_its_weight(bias: Shard, weight: dict[str, Cut], options: Sequence[Whole]) -> dict[str, Cut]:
    """A bias goes with the one beside each of the weights that its own is a part of, or fuses."""
    parts, size = {}, math.prod(bias.shape)
    for name, cut in weight.items():
        beside = [each for each in options if parent(each.name) == parent(name)]
        if len(beside) != 1 or cut.flat:
            return {}
        whole = beside[0]
        if size == whole.size:
            index = _along(cut.index, size) if len(whole.shape) == 1 else None
            parts[whole.name] = Cut(None if index == (range(size),) else index)
        elif len(whole.shape) == 1 and (index := _along(cut.index, size)) and size < whole.size:
            parts[whole.name] = Cut(index)
        elif len(bias.shape) == 1 and (source := _along(cut.source, whole.size)):
            parts[whole.name] = Cut(source=source)
        else:
            return {}
        found = parts[whole.name]
        if any(max(i[0]) >= n for i, n in ((found.index, whole.size), (found.source, size)) if i):
            return {}
    return parts


def _along(index: Index | None, size: int) -> Index | None:
    """So many positions of one axis: of the one that is cut, if two have that many."""
    fitting = [each for each in index or () if len(each) == size]
    return (max(fitting, key=lambda each: each != range(size)),) if fitting else None


def _as_they_are_called(
    shards: Sequence[Shard], wholes: Sequence[Whole], names: Names
) -> dict[Shard, dict[str, Cut]]:
    """The sides may declare their norms in any order, but must apply them in the same one."""
    cuts: dict[Shard, dict[str, Cut]] = {}
    if not shards:
        return cuts
    our_turn, their_turn = _turns(Names(shards[0].run)), _turns(names)
    for shape in {each.shape for each in shards}:
        ours = sorted((s for s in shards if s.shape == shape), key=lambda s: our_turn(s.name))
        theirs = sorted((w for w in wholes if w.shape == shape), key=lambda w: their_turn(w.name))
        if len(ours) == len(theirs):
            cuts |= {shard: {whole.name: Cut()} for shard, whole in zip(ours, theirs, strict=True)}
    return cuts


def _turns(names: Names) -> Callable[[str], int]:
    """For a variable: when the innermost layer around it gave its first output."""
    called = (names.layers.get(line.of) for line in names.rank.tensors("output", 1))
    order = [each for each in dict.fromkeys(called) if each is not None]

    def turn(variable: str) -> int:
        around = [each for each in order if is_under(variable, each)]
        return order.index(max(around, key=len)) if around else len(order)

    return turn
