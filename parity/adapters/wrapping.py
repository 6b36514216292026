"""The candidate of an engine that was made by `Engine.wrapping`."""

import contextlib
import pkgutil
import sys
from contextlib import AbstractContextManager
from dataclasses import replace

import keras

from parity.adapters.distributed import Distributed, DistributedSide, ShardedDistributedSide
from parity.core.errors import CaseError
from parity.core.sides import Candidate
from parity.frameworks.keras import private
from parity.subjects.keras.engine import Wrapping
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.registry import engine_named
from parity.subjects.keras.side import KerasSide, ShardedSide, on_each_rank


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    if engine_named(recipe.job.engine).ranks:
        return on_each_rank(_side, recipe)
    return contextlib.nullcontext(_side(recipe))


def _side(recipe: Recipe) -> KerasSide:
    subject = recipe.build()
    # By its name, since a function from the user's file may not travel to a rank.
    engine = engine_named(recipe.job.engine)
    wrapping = engine.candidate
    assert isinstance(wrapping, Wrapping)
    try:
        model = wrapping.wrapped(subject.model, engine.axes(recipe.job.mesh))
        distribution = keras.distribution.distribution()
    finally:
        keras.distribution.set_distribution(None)  # it holds for the candidate alone
    if not isinstance(model, keras.Model):
        raise CaseError(f"engine {engine.name} gave {type(model).__name__}, not a keras.Model")

    ours = sys.modules.get("tensor_parallel_keras")  # imported only if `wrap` has used it
    if ours and isinstance(model, ours.TensorParallelKeras):
        recipe.compile(model, subject)
        if model.runtime.grid.data > 1:
            return pkgutil.resolve_name("parity.adapters.tensor_parallel:side_of")(recipe, model)
        kind = ShardedSide if wrapping.shards else KerasSide
        return kind(recipe, model, model.sharded_model, model.runtime)
    devices = Distributed(recipe.job.world_size, distribution)
    with devices.scope():
        if distribution is not None:  # the optimizer's own variables must be made under it
            optimizer = type(subject.optimizer).from_config(subject.optimizer.get_config())
            subject = replace(subject, optimizer=optimizer)
        recipe.compile(model, subject)
    holds = any(layer is subject.model for layer in private.all_layers(model))
    kind = ShardedDistributedSide if wrapping.shards else DistributedSide
    return kind(recipe, model, subject.model if holds else model, devices)
