"""Every private name of TensorFlow and Keras that this runtime uses.

tests/engine/test_tensorflow_runtime.py fails when one of them moves.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import (
    auto_control_deps_utils,
    op_def_library,
    op_def_registry,
    ops,
)
from tensorflow.python.ops import resource_variable_ops

Attrs = Mapping[str, tf.compat.v1.AttrValue]
Function: TypeAlias = atomic_function.AtomicFunction
UninitializedVariable = resource_variable_ops.UninitializedVariable
FuncGraph = tf.__internal__.FuncGraph

LAYOUT_ATTR = "_layout"
"""Tells DTensor the layout of each output of an op."""
GRAPH_ATTRS = ("_class", "_has_manual_control_dependencies", "_output_shapes")
"""Attributes that mean something only in the graph where the op was made."""

stop_recording = record.stop_recording
wait = context.async_wait

_fast_execute = pywrap_tfe.TFE_Py_FastPathExecute
_execute = pywrap_tfe.TFE_Py_Execute
_call = Function.call_flat


def intercept(
    mark: str,
    run_op: Callable[[str, Attrs, Sequence[Any], int], list[Any]],
    run_function: Callable[[Function, Sequence[Any]], list[Any]],
) -> None:
    """Divert each eager op and function call that has an input with the attribute `mark`.

    This lies below the gradient tape, which goes on recording the op as the caller wrote it.
    """

    def marked(inputs: Sequence[Any]) -> bool:
        for each in inputs:
            if type(each) is ops.EagerTensor:
                if hasattr(each, mark):
                    return True
            elif isinstance(each, list | tuple) and marked(each):
                return True
        return False

    def fast_execute(*arguments: Any) -> Any:
        if marked(arguments):
            raise core._FallbackException  # makes the op's wrapper call `execute`
        return _fast_execute(*arguments)

    def execute(ctx: Any, device: str, op: Any, inputs: Any, attrs: Any, outputs: int) -> Any:
        if not marked(inputs):
            return _execute(ctx, device, op, inputs, attrs, outputs)
        op = tf.compat.as_str(op)
        return run_op(op, _attr_values(op, attrs or ()), inputs, outputs)

    def call(function: Function, *inputs: Any) -> Any:
        if marked(inputs) and tf.executing_eagerly():
            return run_function(function, inputs)
        return _call(function, *inputs)

    pywrap_tfe.TFE_Py_FastPathExecute = fast_execute
    pywrap_tfe.TFE_Py_Execute = execute
    Function.call_flat = call


def keep_all_reduces_apart() -> None:
    """DTensor's pass that merges all-reduces drops the layouts of their results, and then fails."""
    os.environ["DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION"] = "0"
    # DTensor reads that as it starts, which may have been earlier. It reads this for each function.
    os.environ["DTENSOR_ALLREDUCE_COMBINE_OPTIMIZATION_GROUP_SIZE"] = "1"


def _attr_values(op: str, flat: Sequence[Any]) -> Attrs:
    kinds = {attr.name: attr.type for attr in op_def_registry.get(op).attr}
    return {
        name: op_def_library.value_to_attr_value(value, kinds[name], name)
        for name, value in zip(flat[::2], flat[1::2], strict=True)
        if value is not None and name in kinds
    }


def execute(op: str, attrs: Attrs, inputs: Sequence[Any], outputs: int) -> list[Any]:
    """Run one op that has no list attributes, or one function, as TensorFlow would."""
    public = {name: _plain(value) for name, value in attrs.items() if not name.startswith("_")}
    flat = [part for pair in public.items() for part in pair]
    ctx = context.context()
    try:
        return _execute(ctx._handle, ctx.device_name, op, inputs, tuple(flat), outputs) or []
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None


def run(function: Function, inputs: Sequence[Any], grappler: bool = False) -> list[Any]:
    """Grappler rewrites a function only if the call has a config, as a `tf.function`'s has."""
    config = context.context().function_call_options.config_proto_serialized
    attrs = {"config_proto": tf.compat.v1.AttrValue(s=config)} if grappler else {}
    return execute(function.name.decode(), attrs, inputs, len(function.function_type.flat_outputs))


def _plain(value: Any) -> Any:
    return getattr(value, value.WhichOneof("value"))


def is_stateful(op: str) -> bool:
    definition = op_def_registry.get(op)
    return definition is None or definition.is_stateful


def define(graph: Any) -> Function:
    return atomic_function.from_func_graph(f"{graph.name}_{ops.uid()}", graph, {})


def functions_in(function: Function) -> dict[str, Function]:
    """Those that its ops name. Taking a gradient rewrites the ops, after `children` was fixed."""
    found = (*function.children, *function.graph._functions.values())
    return {each.name.decode(): each for each in found}


def partitioned_ops(function: Function) -> list[str]:
    """The ops that each rank runs for a function, once DTensor has compiled it."""

    def ops_in(name: str) -> Iterator[str]:
        for node in context.get_function_def(name).node_def:
            yield from ops_in(node.attr["f"].func.name) if "f" in node.attr else [node.op]

    prefix = f"{function.name.decode()}__"
    compiled = [name for name in context.context().list_function_names() if name.startswith(prefix)]
    return list(ops_in(compiled[0]))


def must_compile(function: Function) -> bool:
    """Whether it was made with `jit_compile=True`."""
    attrs = function.cached_definition.attr
    return "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b


def written_inputs(op: tf.Operation) -> list[int]:
    """The positions of the resources that `op` may change."""
    _, written = auto_control_deps_utils.get_read_write_resource_inputs(op)
    return [index for index, tensor in enumerate(op.inputs) if tensor in written]


def record_copy(source: Any, copy: Any) -> None:
    """Let gradients flow from `copy` to `source`."""
    record.record_operation("Copy", [copy], [source], lambda gradient: [gradient])


def swap_value(variable: keras.Variable, value: tf.Variable) -> None:
    variable._value = value


def stored_value(variable: keras.Variable) -> tf.Variable:
    """`variable.value`, but never cast by an autocast scope."""
    return variable._value


def variables_of(optimizer: keras.Optimizer) -> Sequence[keras.Variable]:
    """Those that it was built for."""
    return optimizer._trainable_variables


class StepMaker(keras.Model):
    """Lets a subclass wrap Keras' function of an iterator, and has "auto" mean no XLA."""

    def _make_function(self, step: Callable[..., Any]) -> Callable[..., Any]:
        make = super()._make_function
        return self.wrap_steps(lambda: make(step))

    def wrap_steps(self, make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        return make()

    def _resolve_auto_jit_compile(self) -> bool:
        return False
