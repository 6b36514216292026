"""How far rounding moves each of a set of tensors that have no layers to give them a scale."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from parity.judge.floors import Floor, distance, least_rounding
from parity.trace import eps_of

Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class Noise:
    """What is known of one float tensor of the reference."""

    entries: int
    eps: float
    size: Floor
    nudges: Floor = field(default_factory=Floor)
    """The furthest that a nudged run was from it."""
    twin_gap: Floor = field(default_factory=Floor)
    twin_size: Floor | None = None

    @classmethod
    def of(cls, array: np.ndarray, eps: float) -> "Noise":
        return cls(array.size, max(eps, eps_of(array.dtype)), distance(array))

    @property
    def floor(self) -> Floor:
        return self.size * self.eps | self.nudges | self.twin_gap

    def is_zero(self, scale: float) -> bool:
        """Whether it is all rounding. A tensor that is merely small is not: nudges leave it be."""
        if self.twin_size is not None:
            if not self.size.largest:
                return self.twin_size.largest <= 1e-13 * scale
            return self.twin_size.two <= 1e-4 * self.floor.two
        return self.size.two <= 2 * self.floor.two and self.size.largest <= 16 * self.eps * scale


def scale_of(tensors: Iterable[Noise], otherwise: float) -> float:
    """The largest entry of those that are more than rounding."""
    signals = (each.size.largest for each in tensors if each.size.two > 2 * each.floor.two)
    return max(signals, default=otherwise)


def floors(tensors: Mapping[Name, Noise], scale: float, order: float) -> dict[Name, Floor]:
    """Each tensor's floor.

    `scale` is for true zeros, where no other tensor gives one. `order` is from `in_any_order`.
    """
    scale = scale_of(tensors.values(), scale)
    found = {}
    for name, noise in tensors.items():
        found[name] = noise.floor | noise.size * least_rounding(noise.eps, order)
        if noise.is_zero(scale):
            # Where the reference shows rounding of its own, a large neighbour can't inflate that.
            shown = (noise.size | noise.nudges).largest
            least = min(noise.eps * scale, 16 * shown or np.inf)
            found[name] |= replace(Floor(noise.entries**0.5, 1.0) * least, zero=True)
    return found
