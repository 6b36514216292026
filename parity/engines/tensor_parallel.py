"""Our own engine, `TensorParallelKeras`."""

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from parity import backends
from parity.engines.base import Engine
from parity.judge.placement import CollectiveLog
from parity.subjects import KerasModel

if TYPE_CHECKING:
    from parity.keras_models.recipe import Recipe
    from parity.running.sides import Batch, Candidate


def plan_of(subject: KerasModel, world_size: int) -> Any:
    from tensor_parallel_keras import plan_model

    return plan_model(subject.model, world_size, layout=subject.layout)


def wrapped(recipe: "Recipe") -> "Candidate":
    """The candidate in this process: all of its ranks, or one of several."""
    import tensor_parallel_keras
    from parity.keras_models.side import ShardedSide

    class Side(ShardedSide):
        def declared(self) -> Mapping[str, tuple[Any, str]]:
            placements = zip(self.weight_names, self.model.plan.placements, strict=True)
            return {name: (each.state, each.reason) for name, each in placements}

        def collectives(self, batch: "Batch") -> CollectiveLog | None:
            if not hasattr(runtime := self.model.runtime, "traffic"):
                return super().collectives(batch)
            # This runtime runs a program in stages, so only it can find them to read their log.
            with runtime.traffic() as traffic:
                self.run_pass(batch)
            placements = zip(self.weight_names, self.model.plan.placements, strict=True)
            gathered = frozenset(name for name, each in placements if each.name in traffic.gathered)
            return CollectiveLog(dict(traffic.counts), gathered)

    subject = recipe.build()
    model = tensor_parallel_keras.TensorParallelKeras(
        model=subject.model, world_size=recipe.job.world_size, layout=subject.layout
    )
    recipe.compile(model, subject)
    return Side(recipe, model, model.sharded_model, model.runtime)


def _candidate(recipe: "Recipe") -> AbstractContextManager["Candidate"]:
    from parity.running.ranks import on_ranks

    if backends.current().RANKS_ARE_PROCESSES:
        return on_ranks(recipe.job.world_size, wrapped, recipe)
    return contextlib.nullcontext(wrapped(recipe))


ENGINE = Engine(
    "tensor-parallel",
    _candidate,
    reproduces_draws=True,
    dense_gradients=True,
    checkpoints=True,
    cannot_compile=("tensorflow", "torch"),
)
