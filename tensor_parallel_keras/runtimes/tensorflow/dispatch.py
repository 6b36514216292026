"""Run every op and `tf.function` that touches the mesh, in stages.

Results are ordinary tensors. Only inside `scope()` does a weight, or something of its shape made
from it, come back in shards, so that eager layers and optimizers never gather one.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow import private, rules
from tensor_parallel_keras.runtimes.tensorflow.graph import SMALL, Graph, Node, Value, constant
from tensor_parallel_keras.runtimes.tensorflow.mesh import MARK, Mesh, home_of, lend, whole
from tensor_parallel_keras.runtimes.tensorflow.private import Attrs, Function
from tensor_parallel_keras.runtimes.tensorflow.program import Program
from tensor_parallel_keras.runtimes.tensorflow.schedule import BRANCHES, Stage
from tensor_parallel_keras.runtimes.tensorflow.stages import Tensors, tensor_of

_OPS_KEPT = 4096
_state = threading.local()
_functions: weakref.WeakKeyDictionary[Function, dict[Hashable, Program]]
_functions = weakref.WeakKeyDictionary()
_ops: dict[Hashable, Program] = {}


@functools.cache
def start() -> None:
    """From now on, whatever has an input on a mesh comes here. Nothing else is affected."""

    def op(name: str, attrs: Attrs, inputs: Sequence[Any], outputs: int) -> list[Any]:
        with private.stop_recording():
            return _hand_over(_run_op(name, attrs, inputs))

    def function(function: Function, inputs: Sequence[Any]) -> list[Any]:
        with private.stop_recording():
            return _hand_over(_run_function(function, inputs))

    private.keep_all_reduces_apart()
    private.intercept(MARK, op, function)


@contextlib.contextmanager
def scope() -> Iterator[None]:
    outer, _state.inside = getattr(_state, "inside", False), True
    try:
        yield
    finally:
        _state.inside = outer


def _hand_over(results: list[Any]) -> list[Any]:
    return results if getattr(_state, "inside", False) else [whole(each) for each in results]


def _run_function(function: Function, inputs: Sequence[Any]) -> list[Any]:
    if private.must_compile(function):
        return _run_on_xla(function, inputs)
    mesh, key = _mesh_of(inputs), _key(inputs)
    programs = _functions.setdefault(function, {})
    if (mesh, key) not in programs:
        exact = any(home.store.exact for x in inputs if (home := home_of(x)) and home.store)
        graph = Graph(_values(inputs))
        graph.outputs = graph.inline(function, graph.inputs)
        programs[mesh, key] = Program(graph, mesh, _run_deferred, exact)
    return programs[mesh, key](inputs)


def _run_on_xla(function: Function, inputs: Sequence[Any]) -> list[Any]:
    """Keras itself compiles grouped convolutions, whose kernels are planned as gathered."""
    stores = [home.store for tensor in inputs if (home := home_of(tensor)) and home.store]
    if split := [store.name for store in stores if store.split]:
        raise ValueError(
            f"On TensorFlow, XLA cannot compile a function that uses a split weight ({split[0]})."
            " Leave out `jit_compile=True`."
        )
    with lend(inputs, written=inputs) as ordinary:
        return private.run(function, ordinary)


def _run_op(op: str, attrs: Attrs, inputs: Sequence[Any]) -> list[Any]:
    mesh = _mesh_of(inputs)
    settings = {
        index: whole(inputs[index]).numpy()
        for index in rules.settings(op, len(inputs))
        if inputs[index].shape.num_elements() <= SMALL
    }
    texts = [(name, value.SerializeToString(deterministic=True)) for name, value in attrs.items()]
    key = (mesh, op, *texts, _key(inputs), *(array.tobytes() for array in settings.values()))
    if key not in _ops:
        if len(_ops) >= _OPS_KEPT:
            del _ops[next(iter(_ops))]
        graph = Graph(_values(inputs))
        values = [constant(settings[i]) if i in settings else v for i, v in enumerate(graph.inputs)]
        graph.outputs = list(graph.apply(op, attrs, values))
        _ops[key] = Program(graph, mesh, None)
    return _ops[key](inputs)


def _run_deferred(stage: Stage, functions: dict[str, Function], tensors: Tensors) -> None:
    for task in stage.tasks:
        node = task.node
        inputs = [tensor_of(value, tensors) for value in node.inputs]
        if node.op in BRANCHES:
            results = _run_function(functions[_branch(node, whole(inputs[0]))], inputs[1:])
        else:
            results = _run_op(node.op, node.attrs, inputs)
        tensors.update(zip(node.outputs, map(whole, results), strict=True))


def _branch(node: Node, choice: Any) -> str:
    if "branches" not in node.attrs:
        return node.attrs["then_branch" if choice else "else_branch"].func.name
    branches = node.attrs["branches"].list.func
    return branches[int(choice) if 0 <= int(choice) < len(branches) else -1].name


def _mesh_of(inputs: Sequence[Any]) -> Mesh:
    meshes = {home.mesh for tensor in inputs if (home := home_of(tensor))}
    if len(meshes) > 1:
        raise ValueError(
            "One operation or `tf.function` uses tensor-parallel models that are on different"
            f" devices: {sorted(mesh.devices for mesh in meshes)}. Give each its own function."
        )
    return meshes.pop()


def _key(inputs: Sequence[Any]) -> Hashable:
    handles: dict[int, int] = {}
    key: list[Hashable] = []
    for index, tensor in enumerate(inputs):
        home = home_of(tensor)
        held = home.store.variable if home and home.store else tensor
        first = handles.setdefault(id(tensor), index) if tensor.dtype == tf.resource else None
        key.append((held.dtype, tuple(held.shape), home and home.axis, first))
    return tuple(key)


def _values(inputs: Sequence[Any]) -> list[Value]:
    values, handles = [], dict[int, Value]()
    for tensor in inputs:
        value = Value(tensor.dtype, tensor.shape)
        if home := home_of(tensor):
            value.axis, value.weight = home.axis, home.axis is not None
            if home.store:
                value.stored, value.shape = home.store.variable.dtype, home.store.variable.shape
        # A variable that is passed twice must be one value, for its writes to stay in order.
        values.append(
            handles.setdefault(id(tensor), value) if value.dtype == tf.resource else value
        )
    return values
