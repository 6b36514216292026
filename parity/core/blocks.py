"""A batch that is split over mesh axes: which block a rank gets, and where its results belong."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.core.errors import CaseError
from parity.core.jobs import Job
from parity.core.mesh import Mesh
from parity.core.pieces import Index, Piece, positions, selection

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Split:
    """One dimension of the inputs, and the mesh axes that cut it into blocks."""

    dim: int
    length: int
    axes: tuple[str, ...]
    before: int = 1
    """The product of the inputs' dimensions before this one."""
    micro: int = 1
    """Into how many micro-batches each rank cuts its block."""

    def count(self, mesh: Mesh) -> int:
        return mesh.size_along(self.axes)

    def span(self, block: int, count: int) -> range:
        """As `numpy.array_split` cuts: the first blocks take what is left over."""
        size, rest = divmod(self.length, count)
        return range(block * size + min(block, rest), (block + 1) * size + min(block + 1, rest))


def splits_of(
    job: Job,
    shard_inputs: object,
    inputs: Mapping[str, np.ndarray],
    other_axes: Collection[str] = (),
    along_samples: bool = False,
) -> list[Split]:
    """From a subject's `shard_inputs=`. The first input that has a dimension gives its length.

    It may name `other_axes`, and those of the case's other meshes, which split nothing here. With
    `along_samples`, dimension 0 is among the splits even if no axis cuts it.
    """
    names = job.mesh.names
    default = {"data": 0} if "data" in names else {}
    given = default if shard_inputs is None else shard_inputs
    if not isinstance(given, Mapping) or not all(type(d) is int and d >= 0 for d in given.values()):
        raise CaseError('shard_inputs= maps mesh axes to dimensions from 0, such as {"data": 0}')
    known = {*names, *other_axes, *(n for mesh in job.case.options.meshes for n in mesh.names)}
    if unknown := [axis for axis in given if axis not in known]:
        has = f"the mesh is {job.mesh}" if names else "a world size has no named axes: give mesh="
        raise CaseError(f"shard_inputs= names the axis {unknown[0]!r}, but {has}")
    dims = {given[axis] for axis in names if axis in given}
    splits = []
    for dim in sorted(dims | {0} if along_samples else dims):
        axes = tuple(axis for axis in names if given.get(axis) == dim)
        if not (shapes := [each.shape for each in inputs.values() if each.ndim > dim]):
            raise CaseError(f"the axis {axes[0]!r} splits dimension {dim}, which no input has")
        shape = next((each for each in shapes if each[dim] > 1), shapes[0])
        splits.append(Split(dim, shape[dim], axes, math.prod(shape[:dim])))
    return splits


@dataclass(frozen=True)
class Fold:
    """Where a split dimension lies in a tensor. It may have been flattened together with others."""

    dim: int
    outer: int = 1
    """The product of the sizes that come before it within that dimension."""

    def positions(self, size: int, length: int, span: range) -> np.ndarray:
        return np.arange(size).reshape(self.outer, length, -1)[:, span.start : span.stop].ravel()


Layout = tuple[Fold | None, ...]
"""For each split, its fold; None if every block has all of the tensor."""


@dataclass(frozen=True)
class Blocks:
    """One rank's part in the splits."""

    splits: Sequence[Split]
    mesh: Mesh
    rank: int
    micro_batch: int | None = None
    """Which one is meant; None for all of the rank's block."""

    def span(self, split: Split) -> range:
        span = split.span(self.mesh.position(self.rank, split.axes), split.count(self.mesh))
        if self.micro_batch is None or split.micro == 1:
            return span
        size = len(span) // split.micro
        return span[self.micro_batch * size : (self.micro_batch + 1) * size]

    def micro_batches(self, count: int | None = None) -> list["Blocks"]:
        """As many as the splits say, or `count` along dimension 0; none unless they are equal."""
        splits = [replace(s, micro=count) if count and not s.dim else s for s in self.splits]
        total = math.prod(split.micro for split in splits)
        if total != (count or total) or any(len(self.span(s)) % s.micro for s in splits):
            return []
        return [replace(self, splits=splits, micro_batch=number) for number in range(total)]

    def index(self, shape: Shape, layout: Layout) -> Index | None:
        """Of this rank's block in a tensor of that shape."""
        if not any(layout):
            return None
        kept = [np.arange(size) for size in shape]
        for split, fold in zip(self.splits, layout, strict=True):
            if fold and shape[fold.dim]:
                mine = fold.positions(shape[fold.dim], split.length, self.span(split))
                kept[fold.dim] = np.intersect1d(kept[fold.dim], mine)
        return tuple(map(positions, kept))

    def take(
        self, batch: Mapping[str, np.ndarray], layouts: Mapping[str, Layout]
    ) -> dict[str, np.ndarray]:
        return {
            name: each[selection(self.index(each.shape, layouts.get(name, ())))]
            for name, each in batch.items()
        }

    def matching(self, found: Shape, whole: Shape, layout: Layout) -> Layout | None:
        """The layout under which this rank has that shape. It may have gathered some blocks."""
        for option in itertools.product(*((fold, None) if fold else (None,) for fold in layout)):
            index = self.index(whole, option)
            if found == (whole if index is None else tuple(map(len, index))):
                return option
        return None

    def placed(self, piece: Piece, whole: Shape, layout: Layout) -> Piece:
        """A piece of this rank's block, as a piece of the whole."""
        block = self.index(whole, layout)
        if block is None or piece.index is None:
            return replace(piece, index=block or piece.index)
        pairs = zip(block, piece.index, strict=True)
        return replace(
            piece, index=tuple(positions([outer[i] for i in inner]) for outer, inner in pairs)
        )

    def term(self, layout: Layout = ()) -> tuple[int, ...]:
        """This rank's blocks along the splits that a tensor has been summed over."""
        folds = itertools.zip_longest(self.splits, layout)
        return tuple(self.span(split).start for split, fold in folds if not fold)

    def count(self, layout: Layout) -> int:
        """Into how many blocks a tensor is cut."""
        return math.prod(
            s.count(self.mesh) for s, fold in zip(self.splits, layout, strict=False) if fold
        )

    def divisors(self) -> Iterator[int]:
        """What turns the sum over all blocks into a sum or a mean along each axis; means first."""
        sizes = [self.mesh.sizes[axis] for split in self.splits for axis in split.axes]
        return map(math.prod, itertools.product(*((size, 1) for size in sizes)))
