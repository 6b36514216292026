"""The ways in which another framework may hold the same entries: its axes in another order, or
two of them as one. Keras' attention has an axis for the heads, and torch's has none."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]
_MOST_AXES = 5
"""Of a convolution over volumes."""


@dataclass(frozen=True)
class Arrangement:
    """A tensor with its axes in this order, and then in this shape."""

    axes: tuple[int, ...]
    shape: Shape

    def of(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.axes).reshape(self.shape)

    def undone(self, array: np.ndarray, original: Shape) -> np.ndarray:
        ordered = array.reshape([original[axis] for axis in self.axes])
        return ordered.transpose(np.argsort(self.axes))


def reorderings(shape: Shape, wanted: Shape) -> Iterator[Arrangement]:
    if len(shape) <= _MOST_AXES:
        for axes in itertools.permutations(range(len(shape))):
            if tuple(shape[axis] for axis in axes) == wanted:
                yield Arrangement(axes, wanted)


def mergings(shape: Shape, around: Shape) -> Iterator[Arrangement]:
    """Those with one axis less that could be some rows or columns of a tensor of shape `around`."""
    if len(shape) != len(around) + 1 or len(shape) not in (2, 3):
        return
    for axes in itertools.permutations(range(len(shape))):
        sizes = [shape[axis] for axis in axes]
        for at in range(len(around)):
            merged = (*sizes[:at], sizes[at] * sizes[at + 1], *sizes[at + 2 :])
            gaps = [theirs - ours for ours, theirs in zip(merged, around, strict=True)]
            if min(gaps) >= 0 and np.count_nonzero(gaps) <= 1:
                yield Arrangement(axes, merged)
