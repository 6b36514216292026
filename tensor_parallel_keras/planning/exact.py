"""Picks splits that cut no sum: each rank computes whole columns of a layer's product."""

import math
from dataclasses import replace

import keras
from keras import layers

from tensor_parallel_keras import runtimes
from tensor_parallel_keras.planning.pairing import Option
from tensor_parallel_keras.planning.rules import Split, axis_in, main_weight, splits_of

FEWEST_COLUMNS = 16
"""In a shard. Narrower products often take other kernels, and are too small to gain from it."""

SMALL_MODEL = 250_000
"""In parameters. Below it pairs gain next to nothing: see benchmarks/exact_cost.py."""

CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_KINDS = (
    *(layers.Dense, layers.EinsumDense, *CONVOLUTIONS),
    *(layers.ReversibleEmbedding, layers.Embedding),
)


def choose_exact(layer: keras.Layer, options: list[Option], ranks: int) -> tuple[Split, str]:
    """One of the layer's options, and why it is only a way to store the weights, if it is."""
    best = options[0].split
    if reason := why_whole(layer):
        return best, reason
    if "call" in vars(layer):
        return best, "its `call` has been replaced"
    if isinstance(layer, layers.Embedding):  # a lookup adds only zeros from the other ranks
        return best, ""
    columns = [each.split for each in options if _by_column(each.split)]
    if not columns or columns[0].last_resort:
        return best, "this split would cut a sum"
    if _columns(layer) < FEWEST_COLUMNS * ranks:
        return columns[0], f"a shard would have under {FEWEST_COLUMNS} columns"
    # The bias is added after the gather: a compiler then fuses the rest as on one device.
    axes = {name: axis for name, axis in columns[0].axes.items() if name != "bias"}
    return replace(columns[0], axes=axes, reason=f"{columns[0].reason}, then gathered"), ""


def why_whole(layer: keras.Layer) -> str:
    """Empty if the layer is known to be one product or lookup, a bias and an activation."""
    kind = next((each for each in _KINDS if isinstance(layer, each)), None)
    if kind is None or getattr(layer, "groups", 1) > 1:
        return f"no exact split is known for this {type(layer).__name__}"
    parts = ("call", "kernel", "embeddings", "convolution_op")
    if any(getattr(type(layer), name, None) is not getattr(kind, name, None) for name in parts):
        return f"{type(layer).__name__} has arithmetic of its own"
    if kind in CONVOLUTIONS and runtimes.current().Runtime.fuses_convolutions:
        return "the compiler fuses a convolution with the layers around it"
    if layer.lora_enabled:
        return "LoRA's product is added to the kernel"
    return ""


def _by_column(split: Split) -> bool:
    return split.input_axis is None and split.output_axis is not None


def _columns(layer: keras.Layer) -> int:
    kernel = main_weight(layer)
    assert kernel is not None
    axes = {axis_in(each, kernel) for each in splits_of(layer) or () if _by_column(each)}
    return math.prod(kernel.shape[axis] for axis in axes)
