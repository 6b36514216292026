"""A third-party engine: ours, with one fault planted in the candidate."""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from parity.adapters import ENGINES

if TYPE_CHECKING:
    from parity.subjects.keras.recipe import Recipe


def _faulty(recipe: "Recipe", fault: str) -> Any:
    from keras import ops

    from parity.adapters import tensor_parallel

    size = recipe.job.world_size
    side: Any = tensor_parallel.wrapped(recipe)
    norm, up, down = map(side.inner.get_layer, ("norm", "up", "down"))
    match fault:
        case "bias_twice":
            _follow(down, "call", lambda y: y + ops.cast(down.bias, down.compute_dtype))
        case "loss_times_n":
            _follow(side.model, "compute_loss", lambda loss: loss * size)
        case "gradient_twice":
            _follow(up, "call", lambda y: 2 * y - ops.stop_gradient(y))
        case "rate_over_n":
            side.model.optimizer.learning_rate = 0.25 / size
        case "statistics_too_fast":
            norm.momentum **= 2
        case "replicas_apart":
            copies = zip(side.devices.ranks, side.devices.shards(norm.beta.value), strict=True)
            side.devices.set_shards(norm.beta, [each + 0.1 * rank for rank, each in copies])
        case "slots_lost":
            _follow(side, "restore", lambda _: _forget_momentum(side))
    return side


def _follow(owner: Any, method: str, then: Callable[[Any], Any]) -> None:
    """Have the method return `then` of its result."""
    original = getattr(owner, method)
    vars(owner)[method] = functools.wraps(original)(lambda *a, **k: then(original(*a, **k)))


def _forget_momentum(side: Any) -> None:
    for key, slot in side.slots.items():
        if key.part == "momentum":
            side.devices.set_shards(slot, list(map(np.zeros_like, side.devices.shards(slot.value))))


def _candidate(recipe: "Recipe") -> AbstractContextManager[Any]:
    from parity.subjects.keras.side import ShardedSide, on_each_rank

    subject = recipe.build()
    if (fault := subject.model.name) == "unsharded":
        recipe.compile(subject.model, subject)
        return contextlib.nullcontext(ShardedSide(recipe, subject.model))
    return on_each_rank(_faulty, recipe, fault)


ENGINE = replace(ENGINES["tensor-parallel"], name="planted", candidate=_candidate)
