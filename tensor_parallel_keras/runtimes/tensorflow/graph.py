"""A TensorFlow function, or one op, as a flat list of nodes for inputs of known shapes.

DTensor needs static shapes, so nested functions are inlined and sums on shapes are done here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow import private
from tensor_parallel_keras.runtimes.tensorflow.private import Attrs, Function

AttrValue = tf.compat.v1.AttrValue
READ = "ReadVariableOp"
ASSIGNS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
SMALL = 64
"""The most entries of a constant that is kept in NumPy."""

_COPIES = ("Identity", "IdentityN", "PreventGradient", "Snapshot", "StopGradient")
_IDLE = ("BroadcastTo", "Reshape", "Tile", "Sum", "Mean", "Max", "Min", "All", "Any")
"""Ops that do nothing if they keep the shape. Gradients are full of them."""
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_MEASURES: dict[str, Callable[[list[int]], Any]] = {
    "Shape": list,
    "ShapeN": list,
    "VariableShape": list,
    "Size": np.prod,
    "Rank": len,
}


@dataclass(eq=False)
class Value:
    dtype: tf.DType
    shape: tf.TensorShape
    """For the handle of a variable on the mesh, that variable's shape."""
    constant: np.ndarray | None = None
    axis: int | None = None
    """The axis along which it is split."""
    stored: tf.DType | None = None
    """For the handle of a variable on the mesh, that variable's dtype."""
    weight: bool = False
    """Whether it is split, and is a variable or something of a variable's shape made from one."""

    @property
    def static(self) -> bool:
        return self.shape.is_fully_defined()


@dataclass(eq=False)
class Node:
    op: str
    attrs: Attrs
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)
    """The resources among its inputs that it may change."""
    device: str = ""


class Graph:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self.inputs = list(inputs)
        self.outputs: list[Value] = []
        self.nodes: list[Node] = []
        self.functions: dict[str, Function] = {}
        """Those that nodes name. Holding them keeps them defined."""
        self._scratch = tf.Graph()
        self._stand_ins: dict[Value, tf.Tensor] = {}

    def inline(self, function: Function, inputs: Sequence[Value]) -> list[Value]:
        self.functions |= private.functions_in(function)
        traced = function.graph
        done: dict[tf.Operation, Sequence[Value]] = {
            tensor.op: [value] for tensor, value in zip(traced.inputs, inputs, strict=False)
        }

        def value_of(tensor: tf.Tensor) -> Value:
            return visit(tensor.op)[tensor.value_index]

        # Ops are in the order of the program, except that differentiating a loop gives it inputs
        # that were made after it.
        def visit(op: tf.Operation) -> Sequence[Value]:
            if op not in done:
                attrs = {k: v for k, v in op.node_def.attr.items() if k not in private.GRAPH_ATTRS}
                values = [value_of(tensor) for tensor in op.inputs]
                node = Node(op.type, attrs, values, device=op.device)
                node.outputs = [Value(tensor.dtype, tensor.shape) for tensor in op.outputs]
                if any(value.dtype == tf.resource for value in values):
                    node.writes = [values[index] for index in private.written_inputs(op)]
                done[op] = self.add(node)
            return done[op]

        for op in traced.get_operations():
            visit(op)
        # A tape adds outputs to the graph, after those of the function that was made from it.
        count = len(function.function_type.flat_outputs)
        return [value_of(tensor) for tensor in traced.outputs[:count]]

    def apply(self, op: str, attrs: Attrs, inputs: Sequence[Value]) -> Sequence[Value]:
        """Add an op of which only the inputs are known."""
        node = Node(op, attrs, list(inputs))
        made = self._sketch(node)
        node.outputs = [Value(tensor.dtype, tensor.shape) for tensor in made.outputs]
        node.writes = [node.inputs[index] for index in private.written_inputs(made)]
        return self.add(node)

    def add(self, node: Node) -> Sequence[Value]:
        """Add the node or something simpler, and return the values that stand for its outputs."""
        op, inputs, outputs = node.op, node.inputs, node.outputs
        if op == "NoOp":
            return []
        if op in _COPIES:
            return inputs
        if op in _CALLS:
            function = self.functions[node.attrs["f"].func.name]
            if not private.must_compile(function):
                return self.inline(function, inputs)
        if op == "ResourceGather" and inputs[0].stored and not node.attrs["batch_dims"].i:
            return self._read_and_gather(*inputs)
        if op == "GatherV2" and is_lookup(node):
            inputs[1] = self._checked(inputs[1], inputs[0].shape[0])
        if op == READ and inputs[0].stored:
            outputs[0].shape = inputs[0].shape
        if (constants := self._fold(node)) is not None:
            return [constant(array) for array in constants]
        if op == "EnsureShape" and _fits(inputs[0], node.attrs["shape"].shape):
            return inputs

        if not all(value.static for value in outputs):
            for value, tensor in zip(outputs, self._sketch(node).outputs, strict=True):
                if not value.static and value.shape.is_compatible_with(tensor.shape):
                    value.shape = value.shape.merge_with(tensor.shape)
        if op in _IDLE and outputs[0].static and outputs[0].shape == inputs[0].shape:
            return inputs[:1]
        self.nodes.append(node)
        if op in ("While", "StatelessWhile"):  # a loop hands back the handles that it was given
            return [
                a if a.dtype == tf.resource else b for a, b in zip(inputs, outputs, strict=True)
            ]
        return outputs

    def _read_and_gather(self, handle: Value, ids: Value) -> Sequence[Value]:
        (table,) = self.apply(READ, {"dtype": _type(handle.stored)}, [handle])
        attrs = {"Tparams": _type(table.dtype), "Tindices": _type(ids.dtype)}
        attrs |= {"Taxis": _type(tf.int32), "batch_dims": AttrValue(i=0)}
        return self.apply("GatherV2", attrs, [table, ids, constant(np.int32(0))])

    def _checked(self, ids: Value, rows: int) -> Value:
        """The same ids, looked up outside DTensor, which lets one that is out of range pass.

        On a GPU such a lookup gives 0, and so the id -1, whose row is zeros as on one device.
        """
        kind = _type(ids.dtype)
        one, end = (constant(ids.dtype.as_numpy_dtype(number)) for number in (1, rows + 1))
        (numbers,) = self.apply("Range", {"Tidx": kind}, [one, end, one])
        (found,) = self.apply("Gather", {"Tparams": kind, "Tindices": kind}, [numbers, ids])
        return self.apply("Sub", {"T": kind}, [found, one])[0]

    def _fold(self, node: Node) -> list[np.ndarray] | None:
        """The node's outputs, if they are small and known before it runs."""
        inputs, outputs = node.inputs, node.outputs
        if not outputs or not all(_is_number(value.dtype) for value in outputs):
            return None
        if any(value.static and value.shape.num_elements() > SMALL for value in outputs):
            return None
        if node.op == "Const":
            return [tf.make_ndarray(node.attrs["value"].tensor)]
        if node.op in _MEASURES:
            if not all(v.static and (v.stored or v.dtype != tf.resource) for v in inputs):
                return None
            measure, dtype = _MEASURES[node.op], outputs[0].dtype.as_numpy_dtype
            return [np.array(measure(value.shape.as_list()), dtype) for value in inputs]
        if not inputs or any(value.constant is None for value in inputs):
            return None
        if private.is_stateful(node.op) or not _are_plain(node.attrs):
            return None
        tensors = [tf.constant(value.constant) for value in inputs]
        results = private.execute(node.op, node.attrs, tensors, len(outputs))
        if any(result.shape.num_elements() > SMALL for result in results):
            return None
        return [result.numpy() for result in results]

    def _sketch(self, node: Node) -> tf.Operation:
        """The node as an op on its own, for the sake of TensorFlow's shape inference."""
        with self._scratch.as_default():
            for value in node.inputs:
                if value in self._stand_ins:
                    continue
                if value.constant is not None:
                    self._stand_ins[value] = tf.constant(value.constant)
                else:
                    self._stand_ins[value] = placeholder(value)
            inputs = [self._stand_ins[value] for value in node.inputs]
            return self._scratch.create_op(node.op, inputs, attrs=dict(node.attrs))


def constant(array: Any) -> Value:
    array = np.asarray(array)
    return Value(tf.as_dtype(array.dtype), tf.TensorShape(array.shape), array)


def is_lookup(node: Node) -> bool:
    """Whether a `GatherV2` takes rows from a matrix of floats."""
    table, ids, axis = node.inputs
    batched = "batch_dims" in node.attrs and node.attrs["batch_dims"].i
    by_row = axis.constant is not None and not axis.constant.any() and not batched
    matrix = table.static and table.shape.rank == 2 and table.dtype.is_floating
    return by_row and matrix and bool(ids.shape.rank) and ids.dtype in (tf.int32, tf.int64)


def placeholder(value: Value) -> tf.Tensor:
    return tf.compat.v1.placeholder(value.dtype, () if value.stored else value.shape)


def _type(dtype: tf.DType) -> Any:
    return AttrValue(type=dtype.as_datatype_enum)


def _is_number(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_integer or dtype.is_bool


def _are_plain(attrs: Mapping[str, Any]) -> bool:
    return all(
        value.WhichOneof("value") in ("b", "f", "i", "s", "type") for value in attrs.values()
    )


def _fits(value: Value, shape: Any) -> bool:
    return value.static and value.shape.is_compatible_with(tf.TensorShape(shape))
