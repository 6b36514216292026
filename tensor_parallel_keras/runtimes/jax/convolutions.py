"""Runs grouped convolutions on each rank's own shards.

XLA partitions a grouped convolution only when every group has one filter; otherwise it gathers the
kernel. But a shard of such a layer is a smaller layer of the same kind, which Keras can run.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import Mesh, PartitionSpec
from keras import layers

from tensor_parallel_keras.keras_private import attribute
from tensor_parallel_keras.planning.rules import Split

_PLAIN = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)


def is_grouped(layer: Any) -> bool:
    if isinstance(layer, _PLAIN):
        return layer.groups > 1
    return isinstance(layer, _DEPTHWISE + _SEPARABLE) and layer.depth_multiplier > 1


def is_keras_own(layer: Any) -> bool:
    """A subclass's own arithmetic may need the whole kernel, so it must not run on a shard."""
    method = "convolution_op" if isinstance(layer, _PLAIN) else "call"
    base = next(cls for cls in _PLAIN + _DEPTHWISE + _SEPARABLE if isinstance(layer, cls))
    return getattr(type(layer), method) is getattr(base, method)


def run_on_shards(layer: Any, split: Split, mesh: Mesh) -> None:
    if is_grouped(layer) and is_keras_own(layer) and split.input_axis is not None:
        channels = split.input_axis % (layer.rank + 2)
        if isinstance(layer, _PLAIN):
            vars(layer)["convolution_op"] = _grouped(layer, channels, mesh)
        else:
            vars(layer)["call"] = _depthwise(layer, channels, mesh)


def _spec(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, "model")


def _grouped(layer: Any, channels: int, mesh: Mesh) -> Any:
    # Where a rank's filters begin inside a group, the groups are cut into equal smaller ones, each
    # with a copy of the input channels, until every rank has a whole number of them.
    copies = math.lcm(layer.groups, mesh.size) // layer.groups
    local = jax.shard_map(
        layer.convolution_op,
        mesh=mesh,
        in_specs=(_spec(channels), _spec(layer.rank + 1)),
        out_specs=_spec(channels),
    )

    def convolution_op(inputs: Any, kernel: Any) -> Any:
        before, after = inputs.shape[:channels], inputs.shape[channels + 1 :]
        groups = jnp.reshape(inputs, (*before, layer.groups, -1, *after))
        inputs = jnp.repeat(groups, copies, axis=channels).reshape(*before, -1, *after)
        return jax.jit(local)(inputs, keras.ops.convert_to_tensor(kernel))

    return convolution_op


def _depthwise(layer: Any, channels: int, mesh: Mesh) -> Any:
    separable = isinstance(layer, _SEPARABLE)
    kernels = [layer.depthwise_kernel, layer.pointwise_kernel] if separable else [layer.kernel]
    whole_call = layer.call

    def on_one_rank(inputs: Any, *shards: Any) -> Any:
        with (
            keras.StatelessScope() as scope,
            attribute(layer, "use_bias", False),
            attribute(layer, "activation", None),
        ):
            for update in zip(kernels, shards, strict=True):
                scope.add_update(update)
            outputs = whole_call(inputs)
        return jax.lax.psum(outputs, "model") if separable else outputs

    local = jax.shard_map(
        on_one_rank,
        mesh=mesh,
        in_specs=(_spec(channels), *[_spec(layer.rank)] * len(kernels)),
        out_specs=PartitionSpec() if separable else _spec(channels),
    )

    def call(inputs: Any) -> Any:
        outputs = jax.jit(local)(inputs, *(kernel.value for kernel in kernels))
        if layer.use_bias:
            trailing = (1,) * (outputs.ndim - 1 - channels)
            outputs += jnp.reshape(layer.bias.value, (-1, *trailing))
        return layer.activation(outputs) if layer.activation else outputs

    return call
