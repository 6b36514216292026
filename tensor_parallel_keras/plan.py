"""A plan: where each variable of a model lives, and why."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import ml_dtypes  # noqa: F401  (teaches NumPy the names of the small float types)
import numpy as np

State = Literal["split", "gathered", "replicated"]


@dataclass(frozen=True)
class Placement:
    """One variable's place.

    `split` is stored and computed in shards, `gathered` is stored in shards and computed whole,
    and `replicated` is whole on every rank. `axis` is None exactly when it is replicated.
    `path` is Keras' own path for the variable.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    state: State
    axis: int | None
    reason: str
    path: str = field(default="", compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def local_shape(self, world_size: int) -> tuple[int, ...]:
        """The shape of the largest shard."""
        return tuple(
            math.ceil(length / world_size) if axis == self.axis else length
            for axis, length in enumerate(self.shape)
        )

    def bytes_per_rank(self, world_size: int) -> int:
        return math.prod(self.local_shape(world_size)) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Plan:
    """A placement for each of `model.weights`, in that order.

    An `exact` plan splits no sum in the forward pass, so its outputs are one device's, bit for bit.
    """

    world_size: int
    placements: tuple[Placement, ...]
    exact: bool = False

    @property
    def split_fraction(self) -> float:
        """The share of parameters in the state `split`."""
        total = sum(p.size for p in self.placements)
        return sum(p.size for p in self.placements if p.state == "split") / (total or 1)

    @property
    def total_bytes(self) -> int:
        return sum(p.bytes_per_rank(1) for p in self.placements)

    @property
    def bytes_per_rank(self) -> int:
        """The weights on the fullest rank. Each optimizer slot takes as much again."""
        return sum(p.bytes_per_rank(self.world_size) for p in self.placements)

    def to_layout_map(self, mesh: Any, axis_name: str = "model") -> Any:
        """This plan as a `keras.distribution.LayoutMap` over one axis of a `DeviceMesh`.

        Keras looks layouts up by variable path, so the model must be built again under the same
        layer names: name its layers, or call `keras.backend.clear_session()` before each build.
        """
        sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
        if sizes.get(axis_name) != self.world_size:
            raise ValueError(
                f"The plan needs a mesh axis {axis_name!r} of size {self.world_size}, "
                f"but the mesh has {sizes}."
            )
        layouts: dict[str, tuple[str | None, ...]] = {}
        for p in self.placements:
            axes = tuple(axis_name if axis == p.axis else None for axis in range(len(p.shape)))
            if layouts.setdefault(p.path, axes) != axes:
                raise ValueError(
                    f"Weights with different layouts share the Keras path {p.path!r}, which a "
                    "LayoutMap cannot tell apart. Give their layers different names."
                )
        layout_map = keras.distribution.LayoutMap(mesh)
        for path, axes in layouts.items():
            if any(axes):
                layout_map[re.escape(path)] = axes
        return layout_map

    def __str__(self) -> str:
        rows = [("weight", "shape", "per rank", "state", "why")] + [
            (p.name, _shape(p.shape), _shape(p.local_shape(self.world_size)), p.state, p.reason)
            for p in self.placements
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        total = sum(p.size for p in self.placements)
        summary = (
            f"{self.split_fraction:.1%} of {total:,} parameters split over {self.world_size} "
            f"ranks; {_bytes(self.bytes_per_rank)} of {_bytes(self.total_bytes)} per rank"
        )
        if self.exact:
            lines.append("exact: no sum is split, so the outputs are those of one device")
        return "\n".join([*lines, summary])


def _shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def _bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
