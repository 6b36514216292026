"""Where in a tensor the error lies, and which ranks hold each part of that picture."""

import itertools
from collections.abc import Sequence

import numpy as np

from parity.core.arrays import widened
from parity.core.mesh import Mesh
from parity.core.pieces import Index, Joined, Place
from parity.core.records import HeatMap, HeatMapShard
from parity.judge import ranks
from parity.judge.constants import HEAT_MAP_BLOCKS

_MOST_SHARDS = 256
"""More rectangles than this, as of rows dealt out in turn, are too fine to draw."""


def heat_map(reference: np.ndarray, joined: Joined, copy: int, mesh: Mesh) -> HeatMap | None:
    """Columns are the last axis that is split, else the last; rows are all the other axes."""
    if reference.size < 2:
        return None
    split = ranks.split_axes(joined.places)
    axis = split[-1] if split else reference.ndim - 1
    # A split axis goes outermost, so that a shard's rows lie together.
    others = sorted(set(range(reference.ndim)) - {axis}, key=lambda a: (a not in split, a))
    found = joined.copies[copy]
    with np.errstate(invalid="ignore"):
        error = np.where(found == reference, 0, np.abs(widened(found) - widened(reference)))
    error = error.transpose(*others, axis).reshape(-1, reference.shape[axis])
    rows, columns = error.shape
    for along, size in enumerate((rows, columns)):
        starts = np.linspace(0, size, min(size, HEAT_MAP_BLOCKS), endpoint=False).astype(int)
        error = np.maximum.reduceat(error, starts, axis=along)
    shards = _shards(joined.places, copy, reference.shape, others, axis)
    return HeatMap(
        rows=f"{'axes' if len(others) > 1 else 'axis'} {', '.join(map(str, others))}"
        * bool(others),
        columns=f"axis {axis}",
        shape=(rows, columns),
        values=[[float(f"{each:.3g}") for each in row] for row in error],
        row_boundaries=sorted({each.rows[0] for each in shards} - {0}),
        column_boundaries=sorted({each.columns[0] for each in shards} - {0}),
        shards=shards,
        mesh=mesh.sizes,
    )


def _shards(
    places: Sequence[Place], copy: int, shape: tuple[int, ...], others: list[int], axis: int
) -> list[HeatMapShard]:
    """Those that make up this copy of the tensor."""
    if not ranks.holders(places):
        return []
    replicas: dict[Index, list[Place]] = {}
    for place in places:
        replicas.setdefault(place.index or tuple(map(range, shape)), []).append(place)
    shards: list[HeatMapShard] = []
    for index, group in replicas.items():
        shown = min(copy, max(each.copy for each in group))
        holders = sorted({each.rank for each in group if each.copy == shown})
        rows = np.zeros(1, np.int64)
        for other in others:
            rows = np.add.outer(rows * shape[other], np.asarray(index[other], np.int64)).ravel()
        down, across = _runs(rows), _runs(np.asarray(index[axis], np.int64))
        if len(shards) + len(down) * len(across) > _MOST_SHARDS:
            return []
        shards += [
            HeatMapShard(ranks=holders, rows=r, columns=c)
            for r, c in itertools.product(down, across)
        ]
    return shards


def _runs(positions: np.ndarray) -> list[tuple[int, int]]:
    """The start and stop of each stretch without a hole."""
    ordered = np.sort(positions)
    stretches = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    return [(int(each[0]), int(each[-1]) + 1) for each in stretches if each.size]
