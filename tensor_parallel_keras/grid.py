"""How many ranks lie along the data axis and the model axis, and which they are."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

_EXAMPLE = '{"data": 2, "model": 2}'


@dataclass(frozen=True)
class Grid:
    """Each of `data` replicas has the whole model, split over `model` ranks."""

    data: int
    model: int
    data_first: bool = True
    """Ranks count along the last axis first, as in torch's and jax's meshes."""

    @classmethod
    def of(cls, mesh: object, world_size: int | None = None) -> "Grid":
        if not isinstance(mesh, Mapping) or not mesh:
            raise TypeError(f"mesh must give sizes by axis name, as in {_EXAMPLE}, not {mesh!r}.")
        for name, size in mesh.items():
            if name not in ("data", "model"):
                raise ValueError(f'A mesh has the axes "data" and "model", and no {name!r}.')
            if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
                raise ValueError(f"The {name} axis needs a whole size of 1 or more, not {size!r}.")
        data, model = int(mesh.get("data", 1)), int(mesh.get("model", 1))
        if world_size not in (None, data * model):
            raise ValueError(f"The mesh has {data * model} ranks, but world_size is {world_size}.")
        return cls(data, model, next(iter(mesh)) == "data")

    @property
    def size(self) -> int:
        return self.data * self.model

    @property
    def ranks(self) -> np.ndarray:
        """A row for each replica."""
        ranks = np.arange(self.size)
        return ranks.reshape(self.data, -1) if self.data_first else ranks.reshape(self.model, -1).T
