"""TensorFlow's tensors: a `parity.frameworks.Framework`."""

import contextlib
from collections import OrderedDict
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from parity.core.pieces import Piece
from parity.frameworks import Function, Tensors

NAME = "tensorflow"
A_PROCESS_PER_RANK = False
RUNS_AS_WRITTEN = False
WIDENS_CASTS = False


def owns(value: Any) -> bool:
    kinds = (tf.Tensor, tf.Variable, tf.IndexedSlices, tf.SparseTensor)
    return isinstance(value, (*kinds, tf.distribute.DistributedValues))


def from_numpy(array: np.ndarray) -> Any:
    return tf.constant(np.array(array))


def zeros_like(tensor: Any) -> Any:
    return tf.zeros_like(tensor)


def like(tensor: Any, array: np.ndarray) -> Any:
    if not _is_dtensor(tensor):
        return from_numpy(array)
    layout = dtensor.fetch_layout(tensor)
    whole = dtensor.Layout.replicated(layout.mesh, array.ndim)
    return dtensor.relayout(dtensor.copy_to_mesh(from_numpy(array), whole), layout)


def pieces(tensor: Any) -> list[Piece]:
    if not tf.executing_eagerly():
        raise TypeError("it is being traced: return it from the tf.function instead")
    # The parts of a variable that is summed when read are meant to differ.
    summed = getattr(tensor, "synchronization", None) == tf.VariableSynchronization.ON_READ
    if isinstance(tensor, tf.distribute.DistributedValues) and not summed:
        return [Piece(rank, _array(each)) for rank, each in enumerate(tensor.values)]
    if not _is_dtensor(tensor := _dense(tensor)):
        return [Piece(0, _array(tensor))]
    layout, found = dtensor.fetch_layout(tensor), []
    mesh = layout.mesh
    places = zip(mesh.local_device_ids(), mesh.local_device_locations(), strict=True)
    for (rank, place), array in zip(places, map(_array, dtensor.unpack(tensor)), strict=True):
        blocks = zip(layout.sharding_specs, array.shape, strict=False)  # shards are always even
        index = tuple(
            range(place.get(axis, 0) * n, (place.get(axis, 0) + 1) * n) for axis, n in blocks
        )
        found.append(Piece(rank, array, None if layout.is_fully_replicated() else index))
    return found


def gathered(tensor: Any) -> Any:
    if not (tf.executing_eagerly() and _is_dtensor(tensor)):
        return tensor
    mesh = dtensor.fetch_layout(tensor := _dense(tensor)).mesh
    return dtensor.relayout(tensor, dtensor.Layout.replicated(mesh, tensor.shape.rank))


def _dense(tensor: Any) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(tensor))
    return tf.convert_to_tensor(tensor)


def _array(tensor: Any) -> np.ndarray:
    return np.array(_dense(tensor).numpy())


def _is_dtensor(tensor: Any) -> bool:
    # Asking `dtensor.is_dtensor` would start DTensor's runtime in a script that doesn't use it.
    return ":CUSTOM:" in getattr(tensor, "device", "")


def wait(tensors: Tensors) -> None:
    # On the CPU every operation has finished, and asking takes milliseconds.
    if any("GPU" in str(getattr(each, "device", "")) for each in tensors.values()):
        tf.test.experimental.sync_devices()


def process() -> tuple[int, int] | None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    jobs = resolver.cluster_spec().as_dict()
    tasks = [(job, i) for job in ("chief", "worker") for i in range(len(jobs.get(job, ())))]
    task = (resolver.task_type, resolver.task_id)
    return (tasks.index(task), len(tasks)) if task in tasks else None


def most_ranks() -> int:
    return len(tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU"))


def float64() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def compiled(function: Function) -> Function:
    return _graph(function, jit_compile=True)


def as_keras_runs(function: Function) -> Function:
    return _graph(function, jit_compile=False)


def _graph(function: Function, jit_compile: bool) -> Function:
    # tensorflow sorts the keys of a plain dict.
    traced = tf.function(
        lambda names, values: OrderedDict(function(dict(zip(names, values, strict=True)))),
        jit_compile=jit_compile,
    )
    return lambda tensors: traced(tuple(tensors), tuple(tensors.values()))


def jvp(function: Function, at: Tensors, tangents: Tensors) -> Tensors:
    # Jᵀu is linear in u, so its own VJP is Jv. `ForwardAccumulator` does the same, but traces a
    # function for every operation.
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(dict(at))
            outputs = dict(function(dict(at)))
        cotangents = {name: tf.ones_like(each) for name, each in outputs.items()}
        outer.watch(cotangents)
        gradients = _gradients(inner, outputs, at, cotangents)
    return _gradients(outer, gradients, cotangents, tangents)


def vjp(function: Function, at: Tensors, cotangents: Tensors) -> Tensors:
    with tf.GradientTape() as tape:
        tape.watch(dict(at))
        outputs = function(dict(at))
    return _gradients(tape, outputs, at, cotangents)


def _gradients(tape: Any, outputs: Tensors, inputs: Tensors, cotangents: Tensors) -> Tensors:
    found = tape.gradient(
        list(outputs.values()),
        list(inputs.values()),
        [cotangents[name] for name in outputs],
        unconnected_gradients=tf.UnconnectedGradients.ZERO,
    )
    return dict(zip(inputs, map(tf.convert_to_tensor, found), strict=True))
