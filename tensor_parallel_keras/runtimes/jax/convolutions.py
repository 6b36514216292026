"""Runs grouped convolutions on each rank's own shards.

XLA partitions a grouped convolution only when every group has one filter; otherwise it gathers the
kernel. But a shard of such a layer is a smaller layer of the same kind, which Keras can run.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import Mesh
from keras import layers

from tensor_parallel_keras.keras_private import attribute, own_weights, set_for_the_mesh
from tensor_parallel_keras.planning.rules import Split, axis_in
from tensor_parallel_keras.runtimes.jax.devices import AXIS, DATA, has_rows, spec

_PLAIN = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)


def is_grouped(layer: Any) -> bool:
    if isinstance(layer, _PLAIN):
        return layer.groups > 1
    return isinstance(layer, _DEPTHWISE + _SEPARABLE) and layer.depth_multiplier > 1


def is_keras_own(layer: Any) -> bool:
    """A subclass's own arithmetic may need the whole kernel, so it must not run on a shard."""
    base = next(cls for cls in _PLAIN + _DEPTHWISE + _SEPARABLE if isinstance(layer, cls))
    methods = "call", "convolution_op"
    return all(getattr(type(layer), name, None) is getattr(base, name, None) for name in methods)


def run_on_shards(layer: Any, split: Split, mesh: Mesh) -> None:
    """The bias and the activation come afterwards, since they need a sum or every channel."""
    if not (is_grouped(layer) and is_keras_own(layer)) or split.input_axis is None:
        return
    channels = split.input_axis % (layer.rank + 2)
    kernels = [weight for weight in own_weights(layer) if weight is not layer.bias]
    summed, whole_call = split.output_axis is None, layer.call

    def on_one_rank(inputs: Any, *shards: Any) -> Any:
        with (
            keras.StatelessScope() as scope,
            attribute(layer, "use_bias", False),
            attribute(layer, "activation", None),
        ):
            for update in zip(kernels, shards, strict=True):
                scope.add_update(update)
            outputs = whole_call(inputs)
        return jax.lax.psum(outputs, AXIS) if summed else outputs

    def on_all_ranks(rows: bool) -> Any:
        return jax.shard_map(
            on_one_rank,
            mesh=mesh,
            in_specs=(spec(channels, rows), *(spec(axis_in(split, kernel)) for kernel in kernels)),
            out_specs=spec(None if summed else channels, rows),
        )

    programs = {rows: jax.jit(on_all_ranks(rows)) for rows in {False, DATA in mesh.shape}}

    def call(inputs: Any) -> Any:
        if isinstance(layer, _PLAIN):
            inputs = _whole_groups(inputs, channels, layer.groups, mesh.shape[AXIS])
        outputs = programs[has_rows(inputs, mesh)](inputs, *(kernel.value for kernel in kernels))
        if layer.use_bias:
            trailing = (1,) * (outputs.ndim - 1 - channels)
            outputs += jnp.reshape(layer.bias.value, (-1, *trailing))
        return layer.activation(outputs) if layer.activation else outputs

    set_for_the_mesh(layer, "call", call)


def _whole_groups(inputs: Any, channels: int, groups: int, ranks: int) -> Any:
    """Give every rank a whole number of groups.

    Where a rank's filters begin inside a group, the groups are cut into equal smaller ones, each
    with its own copy of the input channels.
    """
    before, after = inputs.shape[:channels], inputs.shape[channels + 1 :]
    grouped = jnp.reshape(inputs, (*before, groups, -1, *after))
    copies = math.lcm(groups, ranks) // groups
    return jnp.repeat(grouped, copies, axis=channels).reshape(*before, -1, *after)
