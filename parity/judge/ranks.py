"""Which ranks a difference lies on. A rank is named only from where its piece really went."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from parity.core.mesh import Mesh
from parity.core.pieces import Joined, Place, Value, selection


def in_words(ranks: Iterable[int], mesh: Mesh) -> str:
    labels = [mesh.label(rank) if rank < mesh.size else str(rank) for rank in sorted(set(ranks))]
    return f"rank{'s' * (len(labels) > 1)} {', '.join(labels)}"


def holders(places: Sequence[Place]) -> list[int]:
    """Nobody, for an array that came whole: it stands as rank 0's wherever it was computed."""
    if all(place.rank == 0 and place.index is None for place in places):
        return []
    return sorted({place.rank for place in places if all(map(len, place.index or ()))})


def lies_off_rank_0(value: Value) -> bool:
    """As a later stage's weight does, or another rank's expert."""
    pieces = value.places if isinstance(value, Joined) else value if isinstance(value, list) else ()
    return bool(pieces) and all(each.rank for each in pieces)


def holding(places: Sequence[Place], wrong: Sequence[np.ndarray]) -> list[int]:
    """The ranks that hold a wrong entry. `wrong` is a mask for each copy."""
    return sorted({each.rank for each in places if wrong[each.copy][selection(each.index)].any()})


def wrong_ranks(places: Sequence[Place], wrong: Sequence[np.ndarray], mesh: Mesh) -> str:
    """A sentence, if some ranks are right and others wrong."""
    bad = holding(places, wrong)
    if not bad or set(bad) >= set(holders(places)):
        return ""
    if not (axes := split_axes(places)):
        return f"It is wrong on {in_words(bad, mesh)} only."
    along = f"{'axes' if len(axes) > 1 else 'axis'} {', '.join(map(str, axes))}"
    return f"It is wrong only in the slice of {in_words(bad, mesh)}, along {along}."


def disagreement(places: Sequence[Place], mesh: Mesh) -> str:
    """`places` are those of replicas that differ from the first."""
    by_first: dict[int, list[int]] = {}
    for place in places:
        if place.differs_from is not None:
            by_first.setdefault(place.differs_from, []).append(place.rank)
    return "; ".join(
        f"{in_words(ranks, mesh)} differ{'s' * (len(ranks) == 1)} from {in_words([first], mesh)}"
        for first, ranks in by_first.items()
    )


def reductions(joined: Joined, mesh: Mesh) -> Iterator[tuple[str, list[int]]]:
    """Each group of copies that a collective might have combined, and what to call it."""
    rank_of: dict[int, int] = {}
    for place in joined.places:
        rank_of.setdefault(place.copy, place.rank)
    if len(mesh.shape) > 1:
        for axis in mesh.names:
            apart = {copy: mesh.axes_between(rank_of[0], rank) for copy, rank in rank_of.items()}
            if len(group := [copy for copy, axes in apart.items() if set(axes) <= {axis}]) > 1:
                yield f"the mesh axis {axis!r}", group
    yield "the ranks", list(range(len(joined.copies)))


def split_axes(places: Sequence[Place]) -> list[int]:
    """Those along which ranks hold different positions. A rank may have several pieces."""
    held: dict[int, dict[int, set[range | tuple[int, ...]]]] = {}
    for place in places:
        for axis, positions in enumerate(place.index or ()):
            held.setdefault(axis, {}).setdefault(place.rank, set()).add(positions)
    return [axis for axis, own in held.items() if len(set(map(frozenset, own.values()))) > 1]
