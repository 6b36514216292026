"""The candidate of an engine that was made by `Engine.wrapping`."""

import contextlib
from contextlib import AbstractContextManager
from dataclasses import replace

import keras

from parity import backends
from parity.engines.base import Wrapping
from parity.engines.distributed import Distributed, DistributedSide, ShardedDistributedSide
from parity.engines.registry import engine_named
from parity.errors import CaseError
from parity.keras_models import private
from parity.keras_models.recipe import Recipe
from parity.keras_models.side import KerasSide, ShardedSide
from parity.running.ranks import on_ranks
from parity.running.sides import Candidate
from tensor_parallel_keras import TensorParallelKeras


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    if engine_named(recipe.job.engine).ranks and backends.current().RANKS_ARE_PROCESSES:
        return on_ranks(recipe.job.world_size, _side, recipe)
    return contextlib.nullcontext(_side(recipe))


def _side(recipe: Recipe) -> KerasSide:
    subject = recipe.build()
    # By its name, since a function from the user's file may not travel to a rank.
    engine = engine_named(recipe.job.engine)
    wrapping = engine.candidate
    assert isinstance(wrapping, Wrapping)
    try:
        model = wrapping.wrap(subject.model, recipe.job.world_size)
        distribution = keras.distribution.distribution()
    finally:
        keras.distribution.set_distribution(None)  # it holds for the candidate alone
    if not isinstance(model, keras.Model):
        raise CaseError(f"engine {engine.name} gave {type(model).__name__}, not a keras.Model")

    if isinstance(model, TensorParallelKeras):
        recipe.compile(model, subject)
        kind = ShardedSide if wrapping.shards else KerasSide
        return kind(recipe, model, model.sharded_model, model.runtime)
    mesh = Distributed(recipe.job.world_size, distribution)
    with mesh.scope():
        if distribution is not None:  # the optimizer's own variables must be made under it
            optimizer = type(subject.optimizer).from_config(subject.optimizer.get_config())
            subject = replace(subject, optimizer=optimizer)
        recipe.compile(model, subject)
    holds = any(layer is subject.model for layer in private.all_layers(model))
    kind = ShardedDistributedSide if wrapping.shards else DistributedSide
    return kind(recipe, model, subject.model if holds else model, mesh)
