"""A layer's call in two parts: the product with its kernel, and what follows that."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers, ops

from tensor_parallel_keras import keras_private
from tensor_parallel_keras.planning.exact import CONVOLUTIONS
from tensor_parallel_keras.planning.rules import Split, axis_in, main_weight, splits_of

_OPTIONS = (
    *("equation", "strides", "padding", "dilation_rate", "data_format"),
    *("reverse_dtype", "logit_soft_cap", "use_bias", "bias_axes", "activation"),
)


@dataclass(frozen=True)
class Product:
    layer: Any
    call: Callable[[Any], Any]
    kernel: keras.Variable
    axis: Any
    """The kernel's split axis."""
    output_axis: int | None
    summed: tuple[Any, Any] | None
    """An axis of the input, and the kernel's axis that is summed with it. None for a lookup."""

    def multiply(self, inputs: Any) -> Any:
        with ExitStack() as stack:
            for name in ("bias", "use_bias", "activation"):
                stack.enter_context(keras_private.attribute(self.layer, name, None))
            return self.call(inputs)

    def finish(self, outputs: Any, bias: Any, activate: bool = True) -> Any:
        """The rest of the call, by the same operations as in Keras, so that they fuse alike."""
        layer = self.layer
        if bias is not None and isinstance(layer, CONVOLUTIONS):
            ones = (1,) * layer.rank
            last = layer.data_format == "channels_last"
            bias = ops.reshape(bias, (1, *ones, -1) if last else (1, -1, *ones))
        if bias is not None:
            outputs = ops.add(outputs, bias)
        activation = getattr(layer, "activation", None) if activate else None
        return outputs if activation is None else activation(outputs)

    @property
    def settings(self) -> tuple[Any, ...]:
        """Products that agree in these take the same kernels."""
        options = repr([getattr(self.layer, name, None) for name in _OPTIONS])
        kernel = tuple(self.kernel.shape), str(self.kernel.value.dtype), self.axis
        return type(self.layer), kernel, self.kernel.trainable, options


def product_of(
    layer: Any, way: Split, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Product:
    """`args` and `kwargs` are those of the call, after its input."""
    kernel, output_axis, summed = main_weight(layer), way.output_axis, None
    if not isinstance(layer, layers.Embedding):
        for split in reversed(splits_of(layer) or ()):
            if split.input_axis is not None and split.output_axis is None:
                summed = split.input_axis, axis_in(split, kernel)
    elif args[0] if args else kwargs.get("reverse"):  # the logits, which sum over the width
        tied = layer.tie_weights
        kernel = kernel if tied else layer.reverse_embeddings
        output_axis, summed = -1, (-1, 1 if tied else 0)

    def bound(inputs: Any) -> Any:
        return call(inputs, *args, **kwargs)

    return Product(layer, bound, kernel, axis_in(way, kernel), output_axis, summed)
