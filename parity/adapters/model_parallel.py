"""`keras-model-parallel`: Keras' own `ModelParallel`, with the user's layout or else our plan."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras

from parity.adapters import layout_maps
from parity.adapters.distributed import Distributed, ShardedDistributedSide
from parity.core.errors import CaseError, Skip
from parity.core.holdings import CollectiveLog
from parity.core.keys import Key
from parity.core.sides import Candidate, Remarks
from parity.core.wording import listed
from parity.frameworks.keras import backends
from parity.loop.loading import build_subject
from parity.subjects import KerasModel
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.side import Declared, on_each_rank
from tensor_parallel_keras import Plan, plan_model

_LARGE = 0.01
"""A weight is large if it holds this share of the parameters."""


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    if backends.current().RANKS_ARE_PROCESSES and recipe.job.mode == "compiled":
        raise Skip("Keras turns torch.compile off under ModelParallel")
    return on_each_rank(_side, recipe)


def _side(recipe: Recipe) -> Candidate:
    # A layout must exist before the variables do, so the model is built once to learn it.
    subject = recipe.build()
    plan, layout = plan_model(subject.model, recipe.job.world_size, even=True), subject.layout
    del subject
    return _Planned(recipe, plan) if layout is None else _OwnLayout(recipe, plan, layout)


class _Side(ShardedDistributedSide):
    def __init__(self, recipe: Recipe, layout_map: keras.distribution.LayoutMap) -> None:
        distribution = keras.distribution.ModelParallel(layout_map=layout_map)
        devices = Distributed(recipe.job.world_size, distribution)
        subject = build_subject(recipe.job, "float64" if recipe.float64 else None, devices.scope)
        assert isinstance(subject, KerasModel)
        with devices.scope():
            subject = recipe.start_from(subject)
            recipe.compile(subject.model, subject)
        super().__init__(recipe, subject.model, devices=devices)


class _Planned(_Side):
    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(recipe, layout_maps.from_plan(plan))
        self._plan = plan

    def declared(self) -> Mapping[Key, Declared]:
        """Only the reasons for what stays whole: how Keras computes with the rest is its affair."""
        placements = zip(self.weight_keys, self._plan.placements, strict=True)
        return {key: (None, each.reason) for key, each in placements if each.axis is None}


class _OwnLayout(_Side):
    def __init__(self, recipe: Recipe, plan: Plan, layout: Any) -> None:
        self._map, self._notes = layout_maps.from_layout(layout, recipe.job.world_size)
        self._plan = plan
        super().__init__(recipe, self._map)

    def declared(self) -> Mapping[Key, Declared]:
        whole = [key for key, variable in self._by_key() if not self._is_split(variable)]
        return dict.fromkeys(whole, (None, "the layout does not split it"))

    def remarks(self) -> Remarks:
        log = self.collectives(self.recipe.sample)
        self.predict(self.recipe.sample)  # a pattern may be for a layer's output
        notes = [*self._notes, self._left_whole(), self._cost(log)]
        return Remarks(list(filter(None, notes)), list(self._map.problems()))

    def _by_key(self) -> list[tuple[Key, keras.Variable]]:
        return list(zip(self.weight_keys, self.model.weights, strict=True))

    def _is_split(self, variable: keras.Variable) -> bool:
        shape = tuple(variable.shape)
        return any(shard.shape != shape for shard in self.devices.shards(variable.value))

    def _left_whole(self) -> str:
        placements = self._plan.placements
        total = sum(each.size for each in placements)
        large = [
            (each.size, key.name, each.axis is not None)
            for (key, variable), each in zip(self._by_key(), placements, strict=True)
            if each.size >= _LARGE * total and len(each.shape) > 1 and not self._is_split(variable)
        ]
        names = [
            f"{name} ({size / total:.0%} of the parameters{'; our plan splits it' * splits})"
            for size, name, splits in sorted(large, reverse=True)
        ]
        return f"Large weights left replicated: {listed(names, 8)}." if names else ""

    def _cost(self, log: CollectiveLog | None) -> str:
        if log is None:
            return ""
        spent = f"Collectives in a forward and backward pass: {_counted(log)} with this layout"
        try:
            ours = _Planned(self.recipe, self._plan).collectives(self.recipe.sample)
        except Exception as error:  # which is no fault of the user's layout
            cause = str(error) if isinstance(error, CaseError) else type(error).__name__
            return f"{spent}. ModelParallel can't run our plan for comparison ({cause})."
        assert ours is not None
        return f"{spent}, {_counted(ours)} with our plan."


def _counted(log: CollectiveLog) -> str:
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(log.counts.items()))
    return f"{sum(log.counts.values())} ({kinds})" if kinds else "0"
