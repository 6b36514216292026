"""Run every op and `tf.function` that touches the mesh, in stages.

Results are ordinary tensors. Only inside `scope()` does a weight, or something of its shape made
from it, come back in shards, so that eager layers and optimizers never gather one.
"""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow import private, rules
from tensor_parallel_keras.runtimes.tensorflow.graph import SMALL, Graph, Node, Value, constant
from tensor_parallel_keras.runtimes.tensorflow.mesh import MARK, Mesh, home_of, lend, whole
from tensor_parallel_keras.runtimes.tensorflow.private import Attrs, Function
from tensor_parallel_keras.runtimes.tensorflow.schedule import (
    BRANCHES,
    VIEWS,
    Place,
    Stage,
    schedule,
)
from tensor_parallel_keras.runtimes.tensorflow.stages import (
    Step,
    Tensors,
    compile_stage,
    tensor_of,
)

_OPS_KEPT = 4096
_state = threading.local()
_functions: weakref.WeakKeyDictionary[Function, dict[Hashable, "Program"]]
_functions = weakref.WeakKeyDictionary()
_ops: dict[Hashable, "Program"] = {}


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


class Program:
    """A graph, compiled for one mesh and for inputs of given shapes and layouts."""

    def __init__(self, graph: Graph, mesh: Mesh, defer: bool) -> None:
        self._mesh, self._functions = mesh, graph.functions
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self.stages = schedule(graph, mesh.size, defer)
        self._steps: list[tuple[Step, set[Value]]] = []
        kept = set(graph.outputs)
        for stage in reversed(self.stages):
            if stage.place is Place.DEFERRED:
                step: Step = functools.partial(_run_deferred, stage, graph.functions)
            else:
                step = compile_stage(stage, mesh, kept)
            last_used = {value for task in stage.tasks for value in task.node.inputs} - kept
            self._steps.insert(0, (step, last_used))
            kept |= last_used

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        for step, last_used in self._steps:
            step(tensors)
            for value in last_used:
                tensors.pop(value, None)

        # A tape knows tensors by identity, so no result may be an input or another result.
        seen, results = set(self._inputs), []
        for value in self._outputs:
            tensor = tensor_of(value, tensors)
            if home_of(tensor) and not value.weight:
                tensor = whole(tensor)
            elif value in seen and value.dtype != tf.resource:
                parts = self._mesh.cut(tensor, value.axis) if value.weight else None
                tensor = self._mesh.pack(parts, value.axis) if parts else tf.identity(tensor)
            seen.add(value)
            results.append(tensor)
        return results

    def gathered_inputs(self) -> dict[int, str]:
        """The position of each split input that is made whole, and an op that needs it so."""
        origin = {value: index for index, value in enumerate(self._inputs) if value.weight}
        gathered = {}
        for stage in self.stages:
            for task in stage.tasks:
                for value, axis in zip(task.node.inputs, task.wants, strict=True):
                    if value not in origin or stage.place is Place.DEFERRED:
                        continue
                    if axis != value.axis:
                        gathered[origin[value]] = task.node.op
                    elif task.node.op in VIEWS:
                        origin[task.node.outputs[0]] = origin[value]
        return gathered


def _run_function(function: Function, inputs: Sequence[Any]) -> list[Any]:
    if private.must_compile(function):
        return _run_on_xla(function, inputs)
    mesh, key = _mesh_of(inputs), _key(inputs)
    programs = _functions.setdefault(function, {})
    if (mesh, key) not in programs:
        graph = Graph(_values(inputs))
        graph.outputs = graph.inline(function, graph.inputs)
        program = Program(graph, mesh, defer=True)
        _warn_of_gathers(program, inputs)
        programs[mesh, key] = program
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
        _ops[key] = Program(graph, mesh, defer=False)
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


def _warn_of_gathers(program: Program, inputs: Sequence[Any]) -> None:
    broken = [
        f"{home.store.name} (for {op})"
        for index, op in program.gathered_inputs().items()
        if (home := home_of(inputs[index])) and home.store and home.store.split
    ]
    if broken:
        warnings.warn(
            "These weights are planned as split, but an operation needs them whole, so they are"
            f" gathered at each step: {', '.join(broken)}. The results are the same.",
            stacklevel=2,
        )
