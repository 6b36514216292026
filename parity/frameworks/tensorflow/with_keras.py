"""Keras on TensorFlow."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.frameworks.keras import backends, private
from parity.frameworks.keras.backends import ROUNDING_SEED, Pass
from parity.frameworks.tensorflow import private as tensorflow_private
from parity.frameworks.tensorflow import rounding

RANKS_ARE_PROCESSES = False
TWIN_MODE = "eager"

calibrating = compiling_quickly = contextlib.nullcontext
rebuilding = tensorflow_private.keeping_kernels


def to_numpy(tensor: Any) -> np.ndarray:
    tensor = tf.convert_to_tensor(tensor)
    if "CUSTOM" in tensor.device and dtensor.is_dtensor(tensor):
        layout = dtensor.fetch_layout(tensor)
        whole = dtensor.Layout.replicated(layout.mesh, layout.rank)
        tensor = dtensor.unpack(dtensor.relayout(tensor, whole))[0]
    if tensor.dtype in (tf.float32, tf.float64) and "CPU" in tensor.backing_device:
        return np.asarray(memoryview(tensor))  # a variable copies a shared buffer before it writes
    return np.asarray(tensor.numpy())


def from_numpy(array: np.ndarray) -> Any:
    return tf.constant(array)


def free(variable: Any) -> None:
    refill(variable, np.zeros(0, variable.dtype))


def refill(variable: Any, array: np.ndarray) -> None:
    tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=from_numpy(array))


def output_shapes(model: Any, x: Any) -> Any:
    return model(x)


def reseed() -> None:
    """Keras' layers use stateless operations, and `tf.random.set_seed` would empty every cache."""
    private.use_as_global(_global_generator())
    _global_generator().state.assign([0, 0])


def reseeding_all_draws() -> contextlib.AbstractContextManager[Any]:
    """`tf.random` keeps its state in each op, out of reach: draw from Keras' generator instead."""
    generator = _global_generator()

    def seeded(name: str) -> Callable[..., Any]:
        stateful, stateless = getattr(tf.random, name), getattr(tf.random, f"stateless_{name}")

        @tf.autograph.experimental.do_not_convert
        def draw(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(stateful).bind(*args, **kwargs).arguments
            drawn = stateless(**given | {"seed": tf.cast(generator.next(), tf.int32)})
            # The twin gets the same numbers, in float64.
            return drawn if "dtype" in given else tf.cast(drawn, keras.config.floatx())

        return draw

    draws: Any = {name: seeded(name) for name in ("normal", "truncated_normal", "uniform")}
    return patch.multiple(tf.random, **draws)


@functools.cache
def _global_generator() -> keras.random.SeedGenerator:
    """One for all models, since a traced step keeps the generator that it first met."""
    return keras.random.SeedGenerator(0, name="global")


def optimizer_step(
    model: Any, optimizer: Any, weights: Sequence[Any]
) -> Callable[[Sequence[Any]], None]:
    return lambda gradients: optimizer.apply(list(gradients), weights)


def densify(optimizer: Any, notify: Callable[[], None]) -> None:
    apply = optimizer.apply

    def apply_dense(gradients: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, tf.IndexedSlices) for each in gradients):
            notify()
        return apply([_dense(each) for each in gradients], *args, **kwargs)

    vars(optimizer)["apply"] = apply_dense


def local_ranks(world_size: int) -> tuple[int, ...]:
    return tuple(range(world_size))


def local_shards(tensor: Any) -> Sequence[Any]:
    if isinstance(tensor, dtensor.DVariable):
        return dtensor.unpack(tensor.read_value())
    return tensor.values if isinstance(tensor, tf.distribute.DistributedValues) else [tensor]


def set_shards(variable: Any, shards: Sequence[np.ndarray]) -> None:
    value = variable.value
    if isinstance(value, dtensor.DVariable):
        value.assign(dtensor.pack(list(map(tf.constant, shards)), value.layout))
    else:
        for copy, shard in zip(local_shards(value), shards, strict=True):
            copy.assign(shard)


def compiler() -> str:
    """With `jit_compile=True`, TensorFlow itself raises on whatever XLA can't compile."""
    if tf.config.functions_run_eagerly():
        raise CaseError("nothing would be compiled: tf.config.run_functions_eagerly is set")
    return "tf.function with XLA"


class Gradients(backends.Gradients):
    def __init__(self, model: Any, *args: Any) -> None:
        super().__init__(model, *args)
        self._order: list[Key] = []
        self._program = (
            self._run
            if model.run_eagerly
            else tf.function(self._run, jit_compile=model.jit_compile)
        )

    def __call__(self, batch: Mapping[str, Any]) -> Pass:
        loss, outputs, layers, (weights, inputs, cotangents) = self._program(dict(batch))
        layers = {name: layers[name] for name in self._order}
        return Pass(loss, outputs, layers, weights, inputs, cotangents)

    def _run(self, batch: Mapping[str, Any]) -> Any:
        model = self.model
        inputs = {name: batch[name] for name in self.nest.floats}
        with tf.GradientTape() as tape, self._capturing(batch) as layers:
            tape.watch(inputs)
            loss, outputs = private.training_loss(model, *self.nest.unpack(batch))
            scaled = model.optimizer.scale_loss(loss)
        self._order = list(layers)
        taps = {n: each for n, each in layers.items() if self.cotangents and each.dtype.is_floating}
        sources = ([variable.value for variable in model.trainable_variables], inputs, taps)
        return loss, outputs, layers, tf.nest.map_structure(_dense, tape.gradient(scaled, sources))

    def _capturing(self, batch: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
        def tap(key: Key, output: Any) -> Any:
            return rounding.in_a_graph(output, batch[ROUNDING_SEED])

        scope = tf.compat.v1.get_default_graph
        return self.capture.outputs(scope, tap if ROUNDING_SEED in batch else None)


def _dense(gradient: Any) -> Any:
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient
