"""Variables that live on the mesh, for a model's weights and an optimizer's slots."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow import dispatch, private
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


@functools.cache
def adapt_optimizers() -> None:
    """From now on, any optimizer lays out a slot like its weight and takes the dense step there.

    This is done to the class because optimizers nest, and a custom loop's is never shown to us.
    """
    add, apply = keras.Optimizer.add_variable_from_reference, keras.Optimizer.apply

    @functools.wraps(add)
    def add_slot(self: Any, reference_variable: Any, *args: Any, **kwargs: Any) -> Any:
        slot = add(self, reference_variable, *args, **kwargs)
        if store := _store_of(reference_variable):
            move(slot, slot.path, store.mesh, store.axis)
        return slot

    @functools.wraps(apply)
    def apply_on_mesh(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        weights = trainable_variables
        if weights is None:
            weights = private.variables_of(self)
        if not isinstance(weights, Sequence) or not any(map(_store_of, weights)):
            return apply(self, grads, trainable_variables)
        dense = [tf.convert_to_tensor(g) if isinstance(g, tf.IndexedSlices) else g for g in grads]
        with dispatch.scope():
            return apply(self, dense, trainable_variables)

    keras.Optimizer.add_variable_from_reference = add_slot
    keras.Optimizer.apply = apply_on_mesh


def _store_of(variable: Any) -> Store | None:
    if isinstance(variable, keras.Variable):
        variable = private.stored_value(variable)
    return variable.store if isinstance(variable, MeshVariable) else None
