"""Variables that live on the mesh, for a model's weights and an optimizer's slots."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow import private
from tensor_parallel_keras.runtimes.tensorflow.mesh import MARK, Home, Mesh, Store


class MeshVariable(private.UninitializedVariable):
    """To TensorFlow an ordinary variable of the full shape, but its handle only points to `store`.

    So no op reaches the DVariable except through this package. DTensor would let an assignment in
    another layout corrupt it.
    """

    def __init__(self, store: Store, like: tf.Variable) -> None:
        name = like.name.removesuffix(":0")
        super().__init__(name=name, shape=like.shape, dtype=like.dtype, trainable=like.trainable)
        self.store = store
        setattr(self.handle, MARK, Home(store.mesh, store.axis, store))

    def numpy(self) -> np.ndarray:
        return self.store.read().numpy()


def move(
    variable: keras.Variable, name: str, mesh: Mesh, axis: int | None, split: bool = False
) -> None:
    with tf.init_scope(), private.stop_recording():
        old = private.stored_value(variable)
        value = old.store.read() if isinstance(old, MeshVariable) else old.read_value()
        private.swap_value(variable, MeshVariable(Store(name, value, mesh, axis, split), old))


def adapt(optimizer: keras.Optimizer) -> None:
    """Have an optimizer lay out each slot like its weight, and take the dense step."""
    for each in _with_inner(optimizer):
        if "add_variable_from_reference" not in vars(each):
            _adapt(each)


def _with_inner(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    yield optimizer
    for value in vars(optimizer).values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, keras.Optimizer):
                yield from _with_inner(each)


def _adapt(optimizer: keras.Optimizer) -> None:
    add, apply = optimizer.add_variable_from_reference, optimizer.apply

    def add_slot(reference_variable: Any, *args: Any, **kwargs: Any) -> keras.Variable:
        slot, weight = add(reference_variable, *args, **kwargs), reference_variable
        if isinstance(weight, keras.Variable):
            weight = private.stored_value(weight)
        if isinstance(weight, MeshVariable):
            move(slot, slot.path, weight.store.mesh, weight.store.axis)
        return slot

    def apply_dense(grads: Any, trainable_variables: Any = None) -> Any:
        dense = [tf.convert_to_tensor(g) if isinstance(g, tf.IndexedSlices) else g for g in grads]
        return apply(dense, trainable_variables)

    optimizer.add_variable_from_reference = add_slot
    optimizer.apply = apply_dense
