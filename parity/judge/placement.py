"""Whether a model is really stored, and computed, in shards."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from parity.results import WeightPlacement


@dataclass(frozen=True)
class Held:
    """How one variable is stored, as read from the runtime."""

    name: str
    shape: tuple[int, ...]
    local_shapes: list[tuple[int, ...]]
    declared: Literal["split", "gathered", "replicated"] | None = None
    """What the engine's plan says, if it has one."""
    reason: str = ""
    slot_of: str | None = None
    """For an optimizer slot, its weight."""

    @property
    def sharded(self) -> bool:
        return any(local != self.shape for local in self.local_shapes)

    @property
    def axis(self) -> int | None:
        """The axis along which it is cut, if there is exactly one."""
        if any(len(local) != len(self.shape) for local in self.local_shapes):
            return None
        cut = [
            axis
            for axis, size in enumerate(self.shape)
            if any(local[axis] != size for local in self.local_shapes)
        ]
        return cut[0] if len(cut) == 1 else None


@dataclass(frozen=True)
class CollectiveLog:
    counts: dict[str, int]
    """By kind: `all-reduce`, `all-gather`, `reduce-scatter`, `all-to-all` and so on."""
    gathered: frozenset[str] = field(default_factory=frozenset)
    """The weights that were gathered whole."""


def describe(holdings: Sequence[Held], log: CollectiveLog | None) -> list[WeightPlacement]:
    """Each weight's state, going by the evidence and not by the engine's word."""
    plan = []
    for held in holdings:
        if held.slot_of is not None:
            continue
        gathered = held.declared == "gathered" or (log is not None and held.name in log.gathered)
        state: Literal["split", "gathered", "replicated"] = (
            "replicated" if not held.sharded else "gathered" if gathered else "split"
        )
        plan.append(
            WeightPlacement(
                name=held.name,
                shape=held.shape,
                state=state,
                local_shapes=held.local_shapes,
                reason=held.reason,
                only_declared=state == "split" and log is None,
            )
        )
    return plan


def split_fraction(plan: Sequence[WeightPlacement]) -> float:
    total = sum(math.prod(weight.shape) for weight in plan)
    split = sum(math.prod(weight.shape) for weight in plan if weight.state == "split")
    return split / total if total else 0.0


def problems(
    holdings: Sequence[Held],
    world_size: int,
    log: CollectiveLog | None = None,
    earlier: Sequence[Held] = (),
) -> Iterator[tuple[str, str]]:
    """Each wrongly placed variable, and what is wrong. `earlier` is a reading of the same mesh."""
    by_name = {held.name: held for held in holdings}
    before = {held.name: held for held in earlier}
    for held in holdings:
        name, shapes = held.name, held.local_shapes
        weight = by_name.get(held.slot_of or "")
        if held.sharded and len(shapes) != world_size:
            yield name, f"it has {len(shapes)} shards for {world_size} ranks"
        elif weight and weight.shape == held.shape and set(weight.local_shapes) != set(shapes):
            yield (
                name,
                f"the ranks hold {shapes} of this slot, but {weight.local_shapes} of its weight",
            )
        elif name in before and set(before[name].local_shapes) != set(shapes):
            yield name, f"the ranks held {before[name].local_shapes} of it, and now hold {shapes}"
        elif held.declared in ("split", "gathered") and not held.sharded and world_size > 1:
            yield name, f"it is declared {held.declared}, but every rank holds all of it"
        elif held.declared == "replicated" and held.sharded:
            yield name, f"it is declared replicated, but the ranks hold {shapes}"
        elif held.declared == "split" and log and name in log.gathered:
            yield name, "it is declared split, but the runtime gathers it whole"
