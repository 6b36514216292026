"""Runs each split layer on its shards where that changes no bit, and gathers its output."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import keras

from tensor_parallel_keras import keras_private
from tensor_parallel_keras.exact import reading
from tensor_parallel_keras.exact.products import Product, product_of
from tensor_parallel_keras.exact.trial import rounds_alike
from tensor_parallel_keras.naming import named_layers
from tensor_parallel_keras.plan import Plan
from tensor_parallel_keras.planning.exact import why_whole
from tensor_parallel_keras.planning.rules import (
    Split,
    main_weight,
    split_in_use,
)
from tensor_parallel_keras.runtimes.base import Runtime


class ExactCalls:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._axes: dict[int, int | None] = {}
        """The split axis of each weight that has been taken on, by its `id()`."""
        self._read_whole: dict[int, str] = {}
        """Why a weight has been read whole, by its `id()`."""
        self._trials: dict[Hashable, bool] = {}

    def take_on(self, model: keras.Layer, plan: Plan) -> None:
        """After `distribute`, and again when the model has gained weights."""
        pairs = zip(model.weights, plan.placements, strict=True)
        new = {id(w): (w, placed) for w, placed in pairs if id(w) not in self._axes}
        for key, (weight, placed) in new.items():
            self._axes[key] = placed.axis
            # A replicated one too: on TensorFlow, that keeps what uses it outside DTensor.
            reading.read_whole(weight, functools.partial(self._gathered, key))
        split = {key for key, (_, placed) in new.items() if placed.state == "split"}
        for layer in named_layers(model).values():
            if id(main_weight(layer)) in split and (way := split_in_use(layer, self._axes)):
                call = functools.partial(self._call, layer, way, layer.call)
                keras_private.set_for_the_mesh(layer, "call", functools.wraps(layer.call)(call))

    def revised(self, model: keras.Layer, plan: Plan) -> Plan:
        """With what the calls so far have shown."""
        placements = (
            replace(placed, state="gathered", reason=self._read_whole[id(weight)])
            if placed.state == "split" and id(weight) in self._read_whole
            else placed
            for weight, placed in zip(model.weights, plan.placements, strict=True)
        )
        return replace(plan, placements=tuple(placements))

    def _gathered(self, key: int, value: Any) -> Any:
        if not keras_private.in_symbolic_scope():
            self._read_whole.setdefault(key, "it is read outside its own layer")
        return self._runtime.whole(value)

    def _call(
        self, layer: Any, way: Split, call: Callable[..., Any], inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        if keras_private.in_symbolic_scope():
            return call(inputs, *args, **kw)

        product = product_of(layer, way, call, args, kw)
        with reading.in_shards([product.kernel]):
            reason = why_whole(layer) or self._objection(product, inputs)
            if not reason:
                outputs = self._runtime.whole(product.multiply(inputs), product.output_axis)
        if reason:
            self._read_whole[id(product.kernel)] = reason
            return call(inputs, *args, **kw)
        return product.finish(outputs, getattr(layer, "bias", None))

    def _objection(self, product: Product, inputs: Any) -> str:
        shape = tuple(inputs.shape)
        if product.summed is None:
            return ""
        if product.axis == product.summed[1]:
            return "this split would cut a sum"
        if not all(isinstance(size, int) for size in shape) or not keras.ops.is_tensor(inputs):
            return "the shape of its input is not known when the step is traced"
        key = (product.settings, shape, self._runtime.kernel_key(inputs))
        if key not in self._trials:
            alike = rounds_alike(self._runtime, product, inputs)
            with self._runtime.eagerly():  # the processes must take the same collectives
                self._trials[key] = bool(self._runtime.agree(int(alike)))
        return "" if self._trials[key] else f"a shard rounds otherwise on inputs of shape {shape}"
