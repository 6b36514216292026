"""Puts arrays and variables on a mesh, and reads them back."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from tensor_parallel_keras.grid import Grid
from tensor_parallel_keras.keras_private import get_mask, is_set_for_the_mesh, set_mask
from tensor_parallel_keras.naming import named_layers
from tensor_parallel_keras.plan import Placement, Plan
from tensor_parallel_keras.planning.layer_rules import cuts_into_gates
from tensor_parallel_keras.planning.rules import split_in_use
from tensor_parallel_keras.runtimes import base
from tensor_parallel_keras.runtimes.jax import convolutions, private
from tensor_parallel_keras.runtimes.jax.activations import call_the_cell, constrain_calls
from tensor_parallel_keras.runtimes.jax.devices import AXIS, DATA, choose_devices, has_rows, spec


class Runtime(base.Runtime):
    uneven = False
    fuses_convolutions = True

    def __init__(self, ranks: int | Grid, device_ids: Sequence[Any] | None = None) -> None:
        super().__init__(ranks)
        self._all_devices = devices = np.array(choose_devices(self.grid.size, device_ids))
        if self.grid.data == 1:
            self.mesh = Mesh(devices, (AXIS,))
        elif self.grid.data_first:
            self.mesh = Mesh(devices[self.grid.ranks], (DATA, AXIS))
        else:
            self.mesh = Mesh(devices[self.grid.ranks.T], (AXIS, DATA))
        self.ranks = tuple(
            rank for rank, d in enumerate(devices) if d.process_index == jax.process_index()
        )
        self.spans_processes = len(self.ranks) < self.grid.size

    @classmethod
    def limit(cls, layer: keras.Layer, placement: Placement) -> Placement:
        if whole := base.needed_by_regularizer(layer, placement):
            reason = whole
        elif cuts_into_gates(layer) and placement.axis == len(placement.shape) - 1:
            reason = "the cell cuts it into gates, across the shards"
        elif convolutions.is_grouped(layer) and not convolutions.is_keras_own(layer):
            reason = "XLA gathers the kernel of a grouped convolution"
        else:
            return placement
        return replace(placement, state="gathered", reason=reason)

    def sharding(self, axis: int | None = None) -> NamedSharding:
        return NamedSharding(self.mesh, spec(axis))

    def state(self, tensor: Any, axis: int | None = None, rows: bool = True) -> Any:
        """Tell XLA that an activation is split on `axis`, or else replicated, and by rows.

        That never changes a value, so it does no harm where the first axis is not the batch.
        """
        if not isinstance(tensor, jax.Array):
            return tensor
        if axis is not None:
            if not -tensor.ndim <= axis < tensor.ndim or tensor.shape[axis] % self.world_size:
                return tensor  # jax states only even splits; XLA can still make an uneven one
            axis %= tensor.ndim
        sharding = NamedSharding(self.mesh, spec(axis, rows and has_rows(tensor, self.mesh)))
        stated = jax.lax.with_sharding_constraint(tensor, sharding)
        if (mask := get_mask(tensor)) is not None:
            set_mask(stated, mask)
        return stated

    def distribute(self, model: keras.Layer, plan: Plan) -> None:
        axes = {id(w): p.axis for w, p in zip(model.weights, plan.placements, strict=True)}
        for variable in model.variables:
            self.adopt(variable, axes.get(id(variable)))
        for layer in () if plan.exact else named_layers(model).values():
            if is_set_for_the_mesh(layer):
                continue
            if split := split_in_use(layer, axes):
                convolutions.run_on_shards(layer, split, self.mesh)
                constrain_calls(layer, split, self.state)
            if isinstance(layer, keras.layers.RNN) and split_in_use(layer.cell, axes):
                call_the_cell(layer)

    def adopt(self, variable: keras.Variable, axis: int | None = None) -> None:
        """Move a variable onto the mesh, unless it is there."""
        if private.layout_of(variable) is None:
            private.place(variable, self.put(np.asarray(variable.value), axis))

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # every array carries its own sharding

    def put(self, array: np.ndarray, axis: int | None = None) -> Any:
        """Every process gets the first one's array, since it may have drawn another."""
        whole = np.asarray(array)
        if self.spans_processes:
            whole = _from_first_process(whole)
        sharding = self.sharding(axis)
        indices = sharding.addressable_devices_indices_map(whole.shape)
        return self._assemble(whole.shape, sharding, [whole[indices[d]] for d in self._devices()])

    def fetch(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, keras.Variable):
            tensor = tensor.value
        if not isinstance(tensor, jax.Array):
            return np.array(tensor)
        if not tensor.is_fully_addressable:
            return np.array(multihost_utils.process_allgather(tensor, tiled=True))
        # `np.array` would leave a whole copy attached to the split array.
        whole = np.empty(tensor.shape, tensor.dtype)
        for shard in tensor.addressable_shards:
            if shard.replica_id == 0:
                whole[shard.index] = shard.data
        return whole

    def shards(self, tensor: Any) -> list[np.ndarray]:
        held = {shard.device: shard.data for shard in tensor.addressable_shards}
        return [np.array(held[device]) for device in self._devices() if device in held]

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None:
        old = variable.value
        shards = [np.asarray(shard, old.dtype) for shard in shards]
        private.place(variable, self._assemble(old.shape, old.sharding, shards))

    def run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.readable(method(*args, **kwargs))

    def whole(self, tensor: Any, axis: int | None = None) -> Any:
        if axis is None:
            return self.state(tensor)
        # After two constraints in a row, XLA gives the second one's result to every other user of
        # the tensor. Backward that is the split one, and it would spread into the forward pass.
        return self.state(jax.lax.optimization_barrier(self.state(tensor, axis)))

    def for_trial(self, function: Callable[..., Any], traced: bool) -> Callable[..., Any]:
        return jax.jit(function) if traced else function

    def readable(self, outputs: Any) -> Any:
        """One process can read a split array, but several each need all of it."""
        if not self.spans_processes:
            return outputs
        return keras.tree.map_structure(lambda each: self.state(each, rows=False), outputs)

    def by_rows(self, batch: Any) -> Any:
        """Split over the data axis. XLA still computes what one device would, sums included."""
        if self.grid.data == 1:
            return batch
        return keras.tree.map_structure(self.state, batch)

    def on_replicas(
        self, model: keras.Model, call: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        return call(*map(self.by_rows, args[:1]), *args[1:], **kwargs)

    def has_value(self, tensor: Any) -> bool:
        return not isinstance(tensor, jax.core.Tracer)

    def eagerly(self) -> contextlib.AbstractContextManager[Any]:
        return jax.core.eval_context()

    @classmethod
    def host(cls) -> contextlib.AbstractContextManager[Any]:
        return jax.default_device(jax.local_devices(backend="cpu")[0])

    def agree(self, number: int) -> int:
        if not self.spans_processes:
            return number
        mine = np.int32(number)
        return int(multihost_utils.broadcast_one_to_all(mine, is_source=0 in self.ranks))

    def barrier(self) -> None:
        if self.spans_processes:
            multihost_utils.sync_global_devices("tensor_parallel_keras")

    def _assemble(self, shape: tuple[int, ...], sharding: Any, shards: list[np.ndarray]) -> Any:
        # Each shard is copied: training donates its buffers, and the source must outlive that.
        with jax.enable_x64(jax.config.jax_enable_x64 or keras.config.x64_mode() == "explicit_x64"):
            parts = [
                jax.device_put(np.array(shard), device)
                for shard, device in zip(shards, self._devices(), strict=True)
            ]
            return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    def _devices(self) -> list[Any]:
        return [self._all_devices[rank] for rank in self.ranks]


def _from_first_process(array: np.ndarray) -> np.ndarray:
    # jax would narrow 64-bit values on the way, so they travel as pairs of words.
    words = np.ravel(array).view(np.uint32) if array.itemsize == 8 else array
    received = multihost_utils.broadcast_one_to_all(words).astype(words.dtype)
    return received.view(array.dtype).reshape(array.shape)
