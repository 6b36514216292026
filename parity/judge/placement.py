"""Whether a model is really stored, and computed, in shards."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from parity.core.holdings import CollectiveLog, Holding
from parity.core.keys import Key
from parity.core.records import WeightPlacement


def describe(holdings: Sequence[Holding], log: CollectiveLog | None) -> list[WeightPlacement]:
    """Each weight's state, going by the evidence and not by the engine's word."""
    plan = []
    for held in holdings:
        if held.key.role == "slot":
            continue
        gathered = held.declared == "gathered" or (
            log is not None and held.key.name in log.gathered
        )
        state: Literal["split", "gathered", "replicated"] = (
            "replicated" if not held.sharded else "gathered" if gathered else "split"
        )
        plan.append(
            WeightPlacement(
                name=held.key.name,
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
    holdings: Sequence[Holding],
    world_size: int,
    log: CollectiveLog | None = None,
    earlier: Sequence[Holding] = (),
) -> Iterator[tuple[Key, str]]:
    """Each wrongly placed variable, and what is wrong. `earlier` is a reading of the same mesh."""
    by_key = {held.key: held for held in holdings}
    before = {held.key: held for held in earlier}
    for held in holdings:
        key, shapes = held.key, held.local_shapes
        weight = by_key.get(key.owner) if key.role == "slot" else None
        if held.sharded and len(shapes) != world_size:
            yield key, f"it has {len(shapes)} shards for {world_size} ranks"
        elif weight and _misfits(held, weight):
            yield (
                key,
                f"the ranks hold {shapes} of this slot, but {weight.local_shapes} of its weight",
            )
        elif key in before and set(before[key].local_shapes) != set(shapes):
            yield key, f"the ranks held {before[key].local_shapes} of it, and now hold {shapes}"
        elif held.declared in ("split", "gathered") and not held.sharded and world_size > 1:
            yield key, f"it is declared {held.declared}, but every rank holds all of it"
        elif held.declared == "replicated" and held.sharded:
            yield key, f"it is declared replicated, but the ranks hold {shapes}"
        elif held.declared == "split" and log and key.name in log.gathered:
            yield key, "it is declared split, but the runtime gathers it whole"


def _misfits(slot: Holding, weight: Holding) -> bool:
    """A slot is cut as its weight is, or further, as under ZeRO."""
    if weight.shape != slot.shape or set(weight.local_shapes) == set(slot.local_shapes):
        return False
    return sum(map(math.prod, slot.local_shapes)) >= sum(map(math.prod, weight.local_shapes))
