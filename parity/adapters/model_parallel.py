"""`keras-model-parallel`: Keras' own `ModelParallel`, with the user's layout or else our plan."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import keras
from keras.distribution import LayoutMap, ModelParallel

from parity.adapters import layout_maps, layout_meshes
from parity.adapters.distributed import (
    Distributed,
    ShardedDistributedSide,
    compiled_under,
    refuse_uneven_batch,
)
from parity.adapters.layout_maps import WatchedMap
from parity.adapters.layout_meshes import LayoutMesh
from parity.core.errors import CaseError, Skip
from parity.core.holdings import CollectiveLog
from parity.core.keys import Key
from parity.core.sides import Candidate, Remarks
from parity.core.wording import listed
from parity.frameworks.keras import backends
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
    if subject.layout is None:
        layout_map, mesh = None, layout_meshes.of_job(recipe.job)
    else:
        layout_map, mesh = layout_maps.from_layout(subject.layout, recipe.job)
    refuse_uneven_batch(recipe, mesh.sizes[mesh.batch_axis])
    plan = plan_model(subject.model, mesh.sizes[mesh.model_axis], even=True, exact=False)
    del subject
    if layout_map is None:
        return _Planned(recipe, plan, mesh)
    return _OwnLayout(recipe, plan, mesh, layout_map)


class _Side(ShardedDistributedSide):
    def __init__(self, recipe: Recipe, plan: Plan, mesh: LayoutMesh, layout: LayoutMap) -> None:
        self._plan, self._mesh = plan, mesh
        distribution = ModelParallel(layout_map=layout, batch_dim_name=mesh.batch_axis)
        devices = Distributed(recipe.job.world_size, distribution)
        super().__init__(recipe, compiled_under(devices, recipe), devices=devices)


class _Planned(_Side):
    def __init__(self, recipe: Recipe, plan: Plan, mesh: LayoutMesh) -> None:
        super().__init__(recipe, plan, mesh, layout_maps.from_plan(plan, mesh))

    def remarks(self) -> Remarks:
        mesh = self._mesh
        unused = [n for n in mesh.other_axes if n != mesh.model_axis and mesh.sizes[n] > 1]
        note = (
            f"Our plan splits along {mesh.model_axis!r} alone, so the ranks along {listed(unused)} "
            "hold copies: give a layout that names them."
        )
        return replace(super().remarks(), notes=[note] if unused else [])

    def declared(self) -> Mapping[Key, Declared]:
        """Only the reasons for what stays whole: how Keras computes with the rest is its affair."""
        placements = zip(self.weight_keys, self._plan.placements, strict=True)
        return {key: (None, each.reason) for key, each in placements if each.axis is None}


class _OwnLayout(_Side):
    def __init__(self, recipe: Recipe, plan: Plan, mesh: LayoutMesh, layout: WatchedMap) -> None:
        self._map = layout
        super().__init__(recipe, plan, mesh, layout)

    def declared(self) -> Mapping[Key, Declared]:
        whole = [key for key, variable in self._by_key() if not self._is_split(variable)]
        return dict.fromkeys(whole, (None, "the layout does not split it"))

    def remarks(self) -> Remarks:
        log = self.collectives(self.recipe.sample)
        self.predict(self.recipe.sample)  # a pattern may be for a layer's output
        notes = [*self._mesh.notes, self._left_whole(), self._cost(log)]
        problems = list(self._map.problems())
        return replace(super().remarks(), notes=list(filter(None, notes)), problems=problems)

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
        spent = (
            f"Collectives in a forward and backward pass on {self._mesh}: {_counted(log)} with "
            "this layout"
        )
        try:
            ours = _Planned(self.recipe, self._plan, self._mesh).collectives(self.recipe.sample)
        except Exception as error:  # which is no fault of the user's layout
            cause = str(error) if isinstance(error, CaseError) else type(error).__name__
            return f"{spent}. ModelParallel can't run our plan for comparison ({cause})."
        assert ours is not None
        return f"{spent}, {_counted(ours)} with our plan."


def _counted(log: CollectiveLog) -> str:
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(log.counts.items()))
    return f"{sum(log.counts.values())} ({kinds})" if kinds else "0"
