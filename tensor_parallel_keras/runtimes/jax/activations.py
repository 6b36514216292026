"""States the sharding of what goes into and comes out of each split layer.

Given only the weights' shardings, XLA may find it cheaper to gather a weight, or let a split
spread along the residual stream. With both ends of a layer fixed it has no reason to. A constraint
holds for the cotangent too, so the backward pass is fixed with it.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras

from tensor_parallel_keras.keras_private import ConvLSTMCell, set_for_the_mesh
from tensor_parallel_keras.planning.rules import Split

_CELLS = (keras.layers.SimpleRNNCell, keras.layers.LSTMCell, keras.layers.GRUCell)

State = Callable[[Any, int | None], Any]


def constrain_calls(layer: keras.Layer, split: Split, state: State) -> None:
    """`state(tensor, axis)` returns the tensor split on that axis, or replicated for None."""
    _constrain(layer, "call", functools.partial(_ends, layer, split), state)
    if isinstance(layer, _CELLS) and split.axes.get("recurrent_kernel") == 0:
        _split_hidden_state(layer, state)
    if isinstance(layer, ConvLSTMCell):  # each of its convolutions is a row split of its own
        channels = -1 if layer.data_format == "channels_last" else 1
        for method, kernel in (("input_conv", "kernel"), ("recurrent_conv", "recurrent_kernel")):
            if split.axes[kernel] == -2:
                _constrain(layer, method, lambda _: (channels, None), state)


def call_the_cell(layer: keras.Layer) -> None:
    """A fused loop reads the cell's kernels itself, and so would miss the cell's constraints."""
    if hasattr(layer, "use_cudnn"):
        set_for_the_mesh(layer, "use_cudnn", False)


def _split_hidden_state(cell: keras.Layer, state: State) -> None:
    """The hidden state is the input of the recurrent kernel, so a row split consumes it too."""
    call = cell.call

    @functools.wraps(call)
    def constrained(inputs: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
        hidden, *rest = keras.tree.flatten(states)
        states = keras.tree.pack_sequence_as(states, [state(hidden, -1), *rest])
        return call(inputs, states, *args, **kwargs)

    set_for_the_mesh(cell, "call", constrained)


def _constrain(layer: keras.Layer, name: str, ends: Callable, state: State) -> None:
    method = getattr(layer, name)

    def state_all(tensors: Any, axis: int | None) -> Any:
        return keras.tree.map_structure(lambda tensor: state(tensor, axis), tensors)

    @functools.wraps(method)
    def constrained(*args: Any, **kwargs: Any) -> Any:
        before, after = ends(kwargs)
        args = (*state_all(args[:1], before), *args[1:])
        return state_all(method(*args, **kwargs), after)

    set_for_the_mesh(layer, name, constrained)


def _ends(layer: keras.Layer, split: Split, kwargs: dict) -> tuple[int | None, int | None]:
    if not isinstance(layer, keras.layers.Embedding):
        return split.input_axis, split.output_axis
    if not kwargs.get("reverse"):
        return None, None  # a lookup starts the residual stream, which must be whole
    by_width = split.output_axis is not None
    return (-1, None) if by_width else (None, -1)
