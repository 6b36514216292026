"""States the sharding of what goes into and comes out of each split layer.

Given only the weights' shardings, XLA may find it cheaper to gather a weight, or let a split
spread along the residual stream. With both ends of a layer fixed it can do neither. A constraint
holds for the cotangent too, so the backward pass is fixed with it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import keras

from tensor_parallel_keras.keras_private import get_mask, set_mask
from tensor_parallel_keras.planning.rules import Split


def constrain_calls(layer: keras.Layer, split: Split, sharding: Callable) -> None:
    call = layer.call

    def state(tensor: Any, axis: int | None) -> Any:
        if not isinstance(tensor, jax.Array):
            return tensor
        if axis is not None:
            ranks = sharding(None).mesh.size
            if not -tensor.ndim <= axis < tensor.ndim or tensor.shape[axis] % ranks:
                return tensor  # a subclass that changed the shapes that its rule describes
            axis %= tensor.ndim
        stated = jax.lax.with_sharding_constraint(tensor, sharding(axis))
        if (mask := get_mask(tensor)) is not None:
            set_mask(stated, mask)
        return stated

    def state_all(tensors: Any, axis: int | None) -> Any:
        return keras.tree.map_structure(lambda tensor: state(tensor, axis), tensors)

    @functools.wraps(call)
    def constrained(*args: Any, **kwargs: Any) -> Any:
        before, after = _ends(layer, split, kwargs.get("reverse", False))
        args = (*(state_all(first, before) for first in args[:1]), *args[1:])
        return state_all(call(*args, **kwargs), after)

    vars(layer)["call"] = constrained


def _ends(layer: keras.Layer, split: Split, reverse: bool) -> tuple[int | None, int | None]:
    if not isinstance(layer, keras.layers.Embedding):
        return split.input_axis, split.output_axis
    if not reverse:
        return None, None  # a lookup starts the residual stream, which must be whole
    by_width = split.output_axis is not None
    return (-1, None) if by_width else (None, -1)
