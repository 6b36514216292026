"""The rules for Keras' own layers.

Attention layers and wrappers need none: their weights belong to the `EinsumDense` layers and
cells inside them.
"""

from typing import Any

from keras import layers

from tensor_parallel_keras.keras_private import ConvLSTMCell
from tensor_parallel_keras.planning.rules import Split, register_rule


def _kernel_axes(axis: int, rank: int, name: str = "kernel") -> dict[str, int]:
    """A kernel's axis, and the same axis of the LoRA factors whose product is added to it."""
    factor = "b" if axis == rank - 1 else "a"
    return {name: axis, f"lora_{name}_{factor}": -1 if factor == "b" else axis}


@register_rule(layers.Dense, layers.TernaryDense)
def _dense(layer: Any) -> list[Split]:
    return [
        Split({**_kernel_axes(1, 2), "bias": 0}, "by column", output_axis=-1),
        Split(_kernel_axes(0, 2), "by row", input_axis=-1),
    ]


@register_rule(layers.EinsumDense)
def _einsum_dense(layer: Any) -> list[Split]:
    """Of several new or summed axes, the outermost in the activation holds the heads."""
    operands, output = layer.equation.replace(" ", "").split("->")
    source, kernel = operands.split(",")
    new = [letter for letter in output if letter in kernel and letter not in source]
    kept = [letter for letter in output if letter in kernel and letter in source]
    summed = [letter for letter in source if letter in kernel and letter not in output]

    def split(letter: str, reason: str, group: list[str], last_resort: bool = False) -> Split:
        axes = _kernel_axes(kernel.index(letter), len(kernel))
        if letter in (layer.bias_axes or ""):
            # The bias spans the output from its first bias axis on, with ones in the gaps.
            letters = output.replace(".", "")
            axes["bias"] = letters.index(letter) - min(map(letters.index, layer.bias_axes))
        ends = _position(letter, source), _position(letter, output)
        return Split(axes, reason, *ends, even=len(group) > 1, last_resort=last_resort)

    def kind(group: list[str], single: str) -> str:
        return f"{single}, on whole heads" if len(group) > 1 else single

    return [
        *(split(letter, f"by axis {letter!r} of the equation", kept) for letter in kept),
        *(split(letter, kind(new, "by column"), new) for letter in new[:1]),
        *(split(letter, kind(summed, "by row"), summed) for letter in summed[:1]),
        *(split(letter, "by an inner column axis", new, True) for letter in new[1:]),
        *(split(letter, "by an inner row axis", summed, True) for letter in summed[1:]),
    ]


def _position(letter: str, term: str) -> int | None:
    """The axis of a letter, counted from the end unless an ellipsis follows it."""
    if letter not in term:
        return None
    index = term.index(letter)
    return index if "." in term[index:] else index - len(term)


@register_rule(layers.Embedding)
def _embedding(layer: Any) -> list[Split]:
    by_vocabulary = {**_kernel_axes(0, 2, "embeddings"), "reverse_embeddings": 1}
    by_width = {**_kernel_axes(1, 2, "embeddings"), "reverse_embeddings": 0}
    return [
        Split(by_vocabulary, "by vocabulary"),
        Split(by_width, "by width", output_axis=-1, last_resort=True),
    ]


def _channels(layer: Any) -> int:
    return -1 if layer.data_format == "channels_last" else 1


@register_rule(layers.Conv1D, layers.Conv2D, layers.Conv3D)
def _convolution(layer: Any) -> list[Split]:
    rank, channels = layer.rank + 2, _channels(layer)
    filters = {**_kernel_axes(rank - 1, rank), "bias": 0}
    if layer.groups > 1:  # a rank's filters read only their own groups' channels
        return [Split(filters, "by output channel", channels, channels)]
    return [
        Split(filters, "by output channel", output_axis=channels),
        Split(_kernel_axes(rank - 2, rank), "by input channel", input_axis=channels),
    ]


@register_rule(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
def _transposed_convolution(layer: Any) -> list[Split]:
    return [
        Split({"kernel": -2, "bias": 0}, "by output channel", output_axis=_channels(layer)),
        Split({"kernel": -1}, "by input channel", input_axis=_channels(layer)),
    ]


@register_rule(layers.DepthwiseConv1D, layers.DepthwiseConv2D)
def _depthwise_convolution(layer: Any) -> list[Split]:
    return [Split({"kernel": -2, "bias": 0}, "by channel", _channels(layer), _channels(layer))]


@register_rule(layers.SeparableConv1D, layers.SeparableConv2D)
def _separable_convolution(layer: Any) -> list[Split]:
    channels = _channels(layer)
    depthwise, filters = {"depthwise_kernel": -2}, {"pointwise_kernel": -1, "bias": 0}
    both = Split(filters | depthwise, "by input, then output channel", channels, channels)
    return [
        # With a multiplier, gathering between the two halves moves more than the input's size.
        *([both] if layer.depth_multiplier == 1 else []),
        Split({"pointwise_kernel": -2} | depthwise, "by input channel", input_axis=channels),
        Split(filters, "by output channel", output_axis=channels),
    ]


def cuts_into_gates(layer: Any) -> bool:
    """Whether a recurrent cell slices its kernels before it multiplies, across a column split."""
    if isinstance(layer, layers.LSTMCell | layers.GRUCell):
        return layer.implementation == 1 or not getattr(layer, "reset_after", True)
    return isinstance(layer, ConvLSTMCell)


@register_rule(layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell)
def _recurrent_cell(layer: Any) -> list[Split]:
    columns = Split({"recurrent_kernel": 1, "kernel": 1, "bias": -1}, "by column")
    rows = Split({"recurrent_kernel": 0, "kernel": 0}, "by row", input_axis=-1)
    return [
        *([rows, columns] if cuts_into_gates(layer) else [columns, rows]),
        Split({"recurrent_kernel": 0}, "by row"),
        Split({"kernel": 0}, "by row", input_axis=-1),
    ]


@register_rule(ConvLSTMCell)
def _convolutional_cell(layer: Any) -> list[Split]:
    return [
        Split({"recurrent_kernel": -2, "kernel": -2}, "by input channel"),
        Split({"recurrent_kernel": -2, "kernel": -1}, "by channel"),
        Split({"recurrent_kernel": -1, "kernel": -1, "bias": 0}, "by output channel"),
    ]


@register_rule(layers.PReLU)
def _prelu(layer: Any) -> list[Split]:
    rank = layer.alpha.ndim
    return [
        Split({"alpha": axis}, "with its input", axis, axis, last_resort=axis != -1)
        for axis in range(-1, -rank - 1, -1)
    ]


@register_rule(layers.AdditiveAttention)
def _additive_attention(layer: Any) -> list[Split]:
    return [Split({"scale": 0}, "by feature")]


@register_rule(layers.STFTSpectrogram)
def _spectrogram(layer: Any) -> list[Split]:
    return [Split({"real_kernel": -1, "imag_kernel": -1}, "by frequency")]


@register_rule(
    layers.Attention,
    layers.BatchNormalization,
    layers.GroupNormalization,
    layers.LayerNormalization,
    layers.Normalization,
    layers.RMSNormalization,
    layers.SpectralNormalization,
)
def _gains_and_statistics(layer: Any) -> list[Split]:
    return []
