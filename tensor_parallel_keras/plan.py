"""A plan: where each variable of a model lives, and why."""

from dataclasses import dataclass
from typing import Literal

State = Literal["split", "gathered", "replicated"]


@dataclass(frozen=True)
class Placement:
    """One variable's place.

    `split` is stored and computed in shards, `gathered` is stored in shards and computed whole,
    and `replicated` is whole on every rank. `axis` is None exactly when it is replicated.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    state: State
    axis: int | None
    reason: str


@dataclass(frozen=True)
class Plan:
    """A placement for each of `model.weights`, in that order."""

    world_size: int
    placements: tuple[Placement, ...]
