"""How a flat batch nests into a model's arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras


@dataclass(frozen=True)
class Nest:
    """The arguments of `train_on_batch`, with a flat batch's keys in place of the arrays."""

    x: Any = None
    y: Any = None
    sample_weight: Any = None
    floats: tuple[str, ...] = ()
    """The inputs that are nudged, and have a gradient check."""

    def unpack(self, batch: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        x, y, sample_weight = (
            None if keys is None else keras.tree.map_structure(batch.get, keys)
            for keys in (self.x, self.y, self.sample_weight)
        )
        return x, y, sample_weight
