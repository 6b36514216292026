"""Tries whether a layer's shards round as the whole layer does, for inputs of one shape.

A backend picks its kernel by the sizes of a product, and kernels add up in different orders. Which
sizes agree depends on the processor, so no rule can tell.
"""

import functools
from typing import Any

import keras
import numpy as np

from tensor_parallel_keras import keras_private
from tensor_parallel_keras.exact.products import Product
from tensor_parallel_keras.runtimes.base import Runtime


def rounds_alike(runtime: Runtime, product: Product, inputs: Any) -> bool:
    """It runs on one device and on drawn values: of `inputs`, only the shape and layout count."""
    assert product.summed
    program = functools.partial(runtime.for_trial, traced=not runtime.has_value(inputs))
    dtype, kernel_dtype = (
        keras.backend.standardize_dtype(each.dtype) for each in (inputs, product.kernel.value)
    )
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(tuple(t.shape), np.float32) for t in (inputs, product.kernel))
    kernel /= x.shape[product.summed[0]] ** 0.5
    bias = getattr(product.layer, "bias", None)
    biases = [] if bias is None else [rng.standard_normal(tuple(bias.shape), np.float32)]
    # A backend may fuse the bias into the product, and one of Keras' own activations too.
    module = getattr(getattr(product.layer, "activation", None), "__module__", "")

    def multiply(x: Any, kernel: Any) -> Any:
        with keras_private.reading_through([product.kernel], lambda _: kernel):
            return product.multiply(x)

    def tensor(array: np.ndarray) -> Any:
        return keras.ops.convert_to_tensor(np.ascontiguousarray(array), kernel_dtype)

    def as_kernel(array: np.ndarray, is_shard: bool) -> Any:
        return runtime.as_kernel(tensor(array), product.kernel, is_shard)

    def agree(x: np.ndarray, kernel: np.ndarray, biases: list[np.ndarray], activate: bool) -> bool:
        def finish(outputs: Any, bias: Any = None) -> Any:
            return product.finish(outputs, bias, activate)

        def both(x: Any, kernel: Any, *bias: Any) -> Any:
            return finish(multiply(x, kernel), *bias)

        source, bias = runtime.laid_out_as(x, inputs), list(map(tensor, biases))
        whole = program(both)(source, as_kernel(kernel, is_shard=False), *bias)
        on_a_rank, shards = program(multiply), _shards(kernel, product.axis, runtime.world_size)
        parts = [on_a_rank(source, as_kernel(each, is_shard=True)) for each in shards]
        joined = program(finish)(keras.ops.concatenate(parts, product.output_axis), *bias)
        return runtime.fetch(whole).tobytes() == runtime.fetch(joined).tobytes()

    with runtime.eagerly():
        if "16" in dtype and not agree(*_cancelling(x, kernel, product.summed, rng), [], False):
            return False
        return agree(x, kernel, biases, module.startswith("keras.src.activations"))


def _shards(array: np.ndarray, axis: int, ranks: int) -> list[np.ndarray]:
    longest = -(-array.shape[axis] // ranks)
    return np.split(array, range(longest, array.shape[axis], longest), axis)


def _cancelling(
    x: np.ndarray, kernel: np.ndarray, summed: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each term has an opposite, so that the result is nothing but the rounding of the sum.

    In 16 bits an ordinary result is too coarse to show how its float32 sum was ordered.
    """
    length = x.shape[summed[0]]
    first, second = rng.permutation(length)[: length // 2 * 2].reshape(2, -1)
    x = x * np.exp2(rng.integers(7, size=x.shape), dtype=np.float32)
    source, weights = np.moveaxis(x, summed[0], 0), np.moveaxis(16 * kernel, summed[1], 0)
    opposed = np.zeros_like(weights)
    source[second], opposed[first], opposed[second] = source[first], weights[first], -weights[first]
    return x, np.moveaxis(opposed, 0, summed[1])
