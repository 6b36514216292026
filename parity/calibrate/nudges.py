"""Moves floats by about as much as rounding does."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from parity.core import spill
from parity.core.arrays import widened

Name = TypeVar("Name", bound=Hashable)


class Nudged(Mapping[Name, np.ndarray]):
    """The arrays, with each entry of the named ones multiplied by 1 ± size whenever it is read.

    The same seed with the size negated gives the opposite nudge. A graded nudge takes any size up
    to twice that, so that the nudges of a few equal terms can't cancel.
    """

    def __init__(
        self,
        arrays: Mapping[Name, np.ndarray],
        names: Collection[Name],
        size: float,
        seed: int,
        graded: bool = False,
        in_float64: bool = False,
    ) -> None:
        self._arrays, self._size, self._graded, self._widens = arrays, size, graded, in_float64
        self._rng, names = np.random.default_rng(seed), set(names)
        self._starts: dict[Name, Mapping[str, Any]] = {}
        for name in filter(names.__contains__, arrays):
            self._starts[name] = self._rng.bit_generator.state
            self._bytes(arrays[name].size)

    def __getitem__(self, name: Name) -> np.ndarray:
        array, size, graded = self._arrays[name], self._size, self._graded
        if name not in self._starts:
            return array
        self._rng.bit_generator.state = self._starts[name]
        array = widened(array) if self._widens else array
        draws = self._bytes(array.size)
        draws = draws if graded else np.unpackbits(draws)[: array.size]
        factors = draws.astype(array.dtype if array.itemsize > 2 else np.float32)
        factors *= size * (4 / 255 if graded else 2)
        factors += 1 - size * (2 if graded else 1)
        factors *= array.reshape(-1)
        return np.asarray(factors, array.dtype).reshape(array.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[Name]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def _bytes(self, entries: int) -> np.ndarray:
        return np.frombuffer(
            self._rng.bytes(entries if self._graded else entries // 8 + 1), np.uint8
        )


def nudged(
    arrays: Mapping[Name, np.ndarray],
    names: Collection[Name],
    size: float,
    seed: int,
    graded: bool = False,
    in_float64: bool = False,
) -> dict[Name, np.ndarray]:
    """As `Nudged`, but made once."""
    return spill.stored(Nudged(arrays, names, size, seed, graded, in_float64).items())
