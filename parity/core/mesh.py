"""Ranks, laid out along named axes."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from parity.core.axes import MAX_WORLD_SIZE, within
from parity.core.errors import UsageError

BATCH_AXES = ("data", "batch")
"""Either name is the axis that splits the batch. The second is Keras' own."""
_EXAMPLE = "such as data=2,model=2"


@dataclass(frozen=True)
class Mesh:
    """Ranks count along the last axis first, as in torch's and jax's meshes."""

    shape: tuple[int, ...]
    names: tuple[str, ...] = ()
    """Empty for a plain world size: one axis, and the whole batch on every rank."""

    @classmethod
    def of_size(cls, world_size: int) -> "Mesh":
        return cls((within("the world size", world_size, 1, MAX_WORLD_SIZE),))

    @classmethod
    def named(cls, given: object) -> "Mesh":
        """From a dict of sizes by axis name, or from text such as `data=2,model=2`."""
        sizes = _parsed(given) if isinstance(given, str) else given
        if not isinstance(sizes, Mapping) or not sizes:
            raise UsageError(f"a mesh gives each axis a size, {_EXAMPLE}, and is not {given!r}")
        for name, size in sizes.items():
            if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*", name):
                raise UsageError(f"a mesh axis is named as a Python variable is, not {name!r}")
            within(f"the size of the mesh axis {name!r}", size, 1, MAX_WORLD_SIZE)
        mesh = cls(tuple(sizes.values()), tuple(sizes))
        if mesh.size > MAX_WORLD_SIZE:
            raise UsageError(
                f"the mesh {mesh} has {mesh.size} ranks; the limit is {MAX_WORLD_SIZE}"
            )
        return mesh

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> dict[str, int]:
        """The one axis of a plain world size is called `world`."""
        return dict(zip(self.names or ("world",), self.shape, strict=True))

    def coordinates(self, rank: int) -> dict[str, int]:
        return {
            name: rank // math.prod(self.shape[axis + 1 :]) % size
            for axis, (name, size) in enumerate(self.sizes.items())
        }

    def size_along(self, axes: Iterable[str]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def position(self, rank: int, axes: Iterable[str]) -> int:
        """The rank's number among those that differ from it only along these axes."""
        place, number = self.coordinates(rank), 0
        for axis in axes:
            number = number * self.sizes[axis] + place[axis]
        return number

    def axes_between(self, a: int, b: int) -> tuple[str, ...]:
        """The axes along which two ranks lie apart."""
        other = self.coordinates(b)
        return tuple(name for name, place in self.coordinates(a).items() if place != other[name])

    def resized(self, axis: int, size: int) -> "Mesh":
        return Mesh((*self.shape[:axis], size, *self.shape[axis + 1 :]), self.names)

    def label(self, rank: int) -> str:
        """The rank's number, and where there are several axes its place on each."""
        if len(self.shape) == 1:
            return str(rank)
        return f"{rank} ({', '.join(f'{n}={at}' for n, at in self.coordinates(rank).items())})"

    def __str__(self) -> str:
        """As it stands in a job's id."""
        if not self.names:
            return str(self.size)
        return ",".join(f"{name}={size}" for name, size in self.sizes.items())


DEFAULT_MESH = Mesh((2,))


def _parsed(text: str) -> dict[str, int]:
    sizes = {}
    for part in text.strip().removesuffix(",").split(","):
        if not (found := re.fullmatch(r"\s*([^=\s]+)\s*=\s*([0-9]{1,9})\s*", part)):
            raise UsageError(f"{text!r} is not a mesh, {_EXAMPLE}")
        if found[1] in sizes:
            raise UsageError(f"the mesh {text!r} names the axis {found[1]!r} twice")
        sizes[found[1]] = int(found[2])
    return sizes
