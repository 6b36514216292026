"""Puts arrays and variables on a mesh, and reads them back."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor_parallel_keras.grid import Grid
from tensor_parallel_keras.keras_private import get_mask, set_for_the_mesh, set_mask
from tensor_parallel_keras.naming import named_layers
from tensor_parallel_keras.plan import Placement, Plan
from tensor_parallel_keras.runtimes import base
from tensor_parallel_keras.runtimes.tensorflow import dispatch, private, variables
from tensor_parallel_keras.runtimes.tensorflow.devices import choose_devices
from tensor_parallel_keras.runtimes.tensorflow.mesh import home_of, mesh_on, whole
from tensor_parallel_keras.runtimes.tensorflow.program import Traffic, watch_traffic
from tensor_parallel_keras.runtimes.tensorflow.variables import MeshVariable


class Runtime(base.Runtime):
    uneven = False

    def __init__(self, ranks: int | Grid, device_ids: Sequence[Any] | None = None) -> None:
        super().__init__(ranks)
        if self.grid.data > 1:
            raise NotImplementedError(
                "On TensorFlow a mesh has one axis, the model axis. Leave out the data axis, or "
                "set KERAS_BACKEND to jax or torch."
            )
        self.mesh = mesh_on(choose_devices(self.world_size, device_ids))
        self.ranks = tuple(range(self.world_size))
        dispatch.start()
        variables.adapt_optimizers()

    @classmethod
    def limit(cls, layer: keras.Layer, placement: Placement) -> Placement:
        """Goes by attributes rather than classes, so as to cover users' own layers."""
        if hasattr(layer, "kernel_size") or isinstance(layer, keras.layers.STFTSpectrogram):
            placement = _gathered(placement, "DTensor cannot convolve with a split kernel")
        if placement.name.endswith("lora_kernel_a") and placement.axis:
            placement = _gathered(placement, "Keras merges this axis with the one before it")
        return cls.limit_inside(layer, placement)

    @classmethod
    def limit_inside(cls, holder: keras.Layer, placement: Placement) -> Placement:
        if hasattr(holder, "state_size"):
            return _gathered(placement, "a recurrent loop runs outside DTensor")
        return placement

    def distribute(self, model: keras.Layer, plan: Plan) -> None:
        """Seed state stays an ordinary variable: random numbers are drawn once, outside DTensor."""
        for weight, placed in zip(model.weights, plan.placements, strict=True):
            if not isinstance(private.stored_value(weight), MeshVariable):
                # An exact plan gathers a weight on purpose, and says so itself.
                split = placed.state == "split" and not plan.exact
                variables.move(weight, placed.name, self.mesh, placed.axis, split)
                private.stored_value(weight).store.exact = plan.exact
        for layer in () if plan.exact else named_layers(model).values():
            if isinstance(layer, keras.layers.EinsumDense) and layer.built:
                set_for_the_mesh(layer, "equation", _with_ellipsis(layer.equation))

    def scope(self) -> AbstractContextManager[None]:
        return dispatch.scope()

    def whole(self, tensor: Any, axis: int | None = None) -> Any:
        """An op that has no rule runs outside DTensor, and this one changes nothing."""
        result = tf.reverse(tensor, tf.constant([], tf.int32))
        if (mask := get_mask(tensor)) is not None:
            set_mask(result, mask)
        return result

    def for_trial(self, function: Callable[..., Any], traced: bool) -> Callable[..., Any]:
        if not traced:
            return function
        # Not a call of the `tf.function` itself, which would warn that it is traced so often.
        graph = tf.function(function, autograph=False)
        return lambda *tensors: graph.get_concrete_function(*tensors)(*tensors)

    def has_value(self, tensor: Any) -> bool:
        return tf.executing_eagerly()

    def eagerly(self) -> AbstractContextManager[Any]:
        return tf.init_scope()

    def traffic(self) -> AbstractContextManager[Traffic]:
        """Log the collectives that this thread runs, and the weights that it gathers."""
        return watch_traffic()

    def put(self, array: np.ndarray) -> Any:
        """An ordinary tensor is copied to the ranks by the first operation that needs it there."""
        return tf.constant(array)

    def fetch(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, keras.Variable):
            tensor = private.stored_value(tensor)
        with private.stop_recording():
            return keras.ops.convert_to_numpy(whole(tensor))

    def shards(self, tensor: Any) -> list[np.ndarray]:
        if isinstance(tensor, keras.Variable):
            tensor = private.stored_value(tensor)
        if isinstance(tensor, MeshVariable):
            parts = tensor.store.read_parts()
        else:
            home = home_of(tensor)
            parts = self.mesh.cut(tensor, home.axis if home else None)
        return [self.fetch(part) for part in parts]

    def set_shards(self, variable: keras.Variable, shards: Sequence[np.ndarray]) -> None:
        value = private.stored_value(variable)
        shapes = [shard.shape for shard in self.shards(value)]
        if (given := [np.shape(shard) for shard in shards]) != shapes:
            raise ValueError(f"{variable.path} has shards of the shapes {shapes}, not {given}.")
        if isinstance(value, MeshVariable):
            value.store.write_parts([tf.constant(shard, value.dtype) for shard in shards])
        elif all(np.array_equal(shard, shards[0], equal_nan=True) for shard in shards):
            value.assign(shards[0])
        else:
            raise ValueError(f"{variable.path} is kept once for all ranks, so they cannot differ.")


def _with_ellipsis(equation: str) -> str:
    """The same equation, with a `...` that stands for no axis if the kernel has three axes or more.

    Keras computes the usual spellings by merging two axes of the kernel, which would gather a
    kernel that is split along the second of them. It gives this spelling to `tf.einsum`. If
    `...` stood for the batch, the kernel's gradient would be made for each row and then summed.
    """
    inputs, kernel, output = equation.replace("->", ",").split(",")
    if "." in equation or len(kernel) < 3 or inputs[0] in kernel or inputs[0] != output[:1]:
        return equation
    return f"...{inputs},{kernel}->...{output}"


def _gathered(placement: Placement, why: str) -> Placement:
    if placement.state != "split":
        return placement
    return dataclasses.replace(placement, state="gathered", reason=f"{placement.reason}; {why}")
