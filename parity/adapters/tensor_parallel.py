"""`tensor-parallel`: our own engine, `TensorParallelKeras`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from parity.core.holdings import CollectiveLog
from parity.core.keys import Key
from parity.core.sides import Batch, Candidate
from parity.subjects import KerasModel
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.side import Declared, ShardedSide, on_each_rank
from tensor_parallel_keras import Plan, TensorParallelKeras, plan_model


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    return on_each_rank(wrapped, recipe)


def plan_of(subject: KerasModel, world_size: int) -> Plan:
    return plan_model(subject.model, world_size, layout=subject.layout)


def wrapped(recipe: Recipe) -> ShardedSide:
    """The candidate in this process: all of its ranks, or one of several."""
    subject = recipe.build()
    model = TensorParallelKeras(
        model=subject.model, world_size=recipe.job.world_size, layout=subject.layout
    )
    recipe.compile(model, subject)
    return _Side(recipe, model, model.sharded_model, model.runtime)


class _Side(ShardedSide):
    def declared(self) -> Mapping[Key, Declared]:
        placements = zip(self.weight_keys, self.model.plan.placements, strict=True)
        return {key: (each.state, each.reason) for key, each in placements}

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        if not hasattr(runtime := self.model.runtime, "traffic"):
            return super().collectives(batch)
        # This runtime runs a program in stages, so only it can find them to read their log.
        with runtime.traffic() as traffic:
            self.run_pass(batch)
        placements = zip(self.weight_keys, self.model.plan.placements, strict=True)
        gathered = frozenset(key.name for key, each in placements if each.name in traffic.gathered)
        return CollectiveLog(dict(traffic.counts), gathered)
