"""Turn a stage into a function, for DTensor or for ordinary TensorFlow, and run it."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf
from tensorflow.experimental import dtensor

from tensor_parallel_keras.runtimes.tensorflow import private
from tensor_parallel_keras.runtimes.tensorflow.graph import (
    ASSIGNS,
    READ,
    AttrValue,
    Value,
    placeholder,
)
from tensor_parallel_keras.runtimes.tensorflow.mesh import Mesh, lend, store_of
from tensor_parallel_keras.runtimes.tensorflow.schedule import Place, Stage, Task, has_effects

Tensors = dict[Value, Any]
Step = Callable[[Tensors], None]
"""Runs a stage: reads its inputs from the dict and adds its results."""

_COLLECTIVES = {
    "CollectiveReduceV2": "all-reduce",
    "CollectiveGatherV2": "all-gather",
    "CollectiveReduceScatterV2": "reduce-scatter",
    "CollectiveAllToAllV2": "all-to-all",
}


def compile_stage(
    stage: Stage, mesh: Mesh, kept: Collection[Value], grappler: bool = False
) -> Step:
    """`kept` has the values that are used after the stage."""
    if stage.place is Place.ORDINARY:
        return _Ordinary(stage, mesh, kept, grappler)
    if all(task.node.op in (READ, *ASSIGNS) for task in stage.tasks) and not any(
        task.node.op != READ and task.node.inputs[1].axis not in (None, task.wants[1])
        for task in stage.tasks
    ):
        return lambda tensors: _move(stage, mesh, tensors)
    return _OnMesh(stage, mesh, kept)


def collectives_of(step: Step) -> Counter[str]:
    """Those of a step that has run. Handing a split value to an ordinary stage is a gather."""
    if isinstance(step, _OnMesh):
        ops = [op for op in private.partitioned_ops(step.function) if op.startswith("Collective")]
        return Counter(_COLLECTIVES.get(op, op) for op in ops)
    if isinstance(step, _Ordinary):
        return Counter("all-gather" for value, _ in step.inputs if value.axis is not None)
    return Counter()


def tensor_of(value: Value, tensors: Tensors) -> Any:
    return tensors[value] if value.constant is None else tf.constant(value.constant)


def _is_long_sum_of_shards(task: Task) -> bool:
    """On a CPU, a shard that is narrower than a vector register is added up term by term, and
    rounds several times worse than the whole tensor would. Such sums are taken in float64."""
    node = task.node
    if node.op not in ("Sum", "Mean", "BiasAddGrad") or node.outputs[0].axis is None:
        return False
    terms = node.inputs[0].shape.num_elements() // node.outputs[0].shape.num_elements()
    return node.outputs[0].dtype == tf.float32 and terms > 1024


def _move(stage: Stage, mesh: Mesh, tensors: Tensors) -> None:
    """Reading and writing variables is not worth a compilation."""
    for task in stage.tasks:
        node = task.node
        store = store_of(tensors[node.inputs[0]])
        if node.op == READ:
            tensors[node.outputs[0]] = mesh.pack(store.read_parts(), store.axis)
        else:
            store.write(tensor_of(node.inputs[1], tensors), node.op)


class _Function:
    def __init__(self, stage: Stage, mesh: Mesh, kept: Collection[Value]) -> None:
        self.mesh = mesh
        self.inputs: list[tuple[Value, int | None]] = []
        self.outputs = [v for task in stage.tasks for v in task.node.outputs if v in kept]
        graph = private.FuncGraph(f"{stage.place.name.lower()}_stage")
        made: dict[tuple[Value, int | None], tf.Tensor] = {}
        ops: dict[Task, tf.Operation] = {}
        with graph.as_default():
            for task in stage.tasks:
                node = task.node
                wanted = zip(node.inputs, task.wants, strict=True)
                inputs = [self.obtain(value, axis, made) for value, axis in wanted]
                earlier = [ops[other] for other in task.after if other in ops]
                with graph.control_dependencies(earlier):
                    ops[task] = self.emit(graph, task, inputs)
                for value, tensor in zip(node.outputs, ops[task].outputs, strict=True):
                    made[value, value.axis] = tensor
        graph.inputs = [made[key] for key in self.inputs]
        graph.outputs = [made[value, value.axis] for value in self.outputs]
        graph.control_outputs = [op for task, op in ops.items() if has_effects(task.node)]
        self.function = private.define(graph)

    def obtain(self, value: Value, axis: int | None, made: dict[Any, tf.Tensor]) -> tf.Tensor:
        if value.constant is not None and axis is None:
            return tf.constant(value.constant)
        if (value, axis) not in made:
            made[value, axis] = placeholder(value)
            self.inputs.append((value, axis))
        return made[value, axis]

    def emit(self, graph: tf.Graph, task: Task, inputs: list[tf.Tensor]) -> tf.Operation:
        raise NotImplementedError


class _Ordinary(_Function):
    def __init__(self, stage: Stage, mesh: Mesh, kept: Collection[Value], grappler: bool) -> None:
        super().__init__(stage, mesh, kept)
        self._grappler = grappler
        self._written = {v for task in stage.tasks for v in task.node.writes if v.stored}

    def emit(self, graph: tf.Graph, task: Task, inputs: list[tf.Tensor]) -> tf.Operation:
        with graph.device(task.node.device):
            return graph.create_op(task.node.op, inputs, attrs=dict(task.node.attrs))

    def __call__(self, tensors: Tensors) -> None:
        written = [tensors[value] for value in self._written]
        with lend([tensors[value] for value, _ in self.inputs], written) as inputs:
            results = private.run(self.function, inputs, self._grappler)
            tensors.update(zip(self.outputs, results, strict=True))


class _OnMesh(_Function):
    """Every layout is stated, so that DTensor guesses none and only supplies the collectives."""

    def obtain(self, value: Value, axis: int | None, made: dict[Any, tf.Tensor]) -> tf.Tensor:
        is_outside_and_whole = value.axis is None and (value, None) not in made
        if (value, axis) in made or axis == value.axis or is_outside_and_whole:
            return super().obtain(value, axis, made)
        source = self.obtain(value, value.axis if axis is None else None, made)
        made[value, axis] = dtensor.relayout(source, self.mesh.layout(value.shape.rank, axis))
        return made[value, axis]

    def emit(self, graph: tf.Graph, task: Task, inputs: list[tf.Tensor]) -> tf.Operation:
        node, attrs = task.node, dict(task.node.attrs)
        layouts = [self.mesh.layout(v.shape.rank, v.axis).to_string() for v in node.outputs]
        if layouts:
            listed = AttrValue.ListValue(s=[layout.encode() for layout in layouts])
            attrs[private.LAYOUT_ATTR] = AttrValue(list=listed)
        if not _is_long_sum_of_shards(task) or not self.mesh.devices[0].startswith("CPU"):
            return graph.create_op(node.op, inputs, attrs=attrs)
        layout = self.mesh.layout(node.inputs[0].shape.rank, task.wants[0])
        wide = dtensor.relayout(tf.cast(inputs[0], tf.float64), layout)
        attrs["T"] = AttrValue(type=tf.float64.as_datatype_enum)
        total = graph.create_op(node.op, [wide, *inputs[1:]], attrs=attrs).outputs[0]
        return tf.cast(total, tf.float32).op

    def __call__(self, tensors: Tensors) -> None:
        inputs = [
            store_of(tensors[value]).variable.handle
            if value.stored
            else self.mesh.place(tensor_of(value, tensors), axis)
            for value, axis in self.inputs
        ]
        with tf.device(dtensor.device_name()):
            results = private.run(self.function, inputs)
        private.wait()  # DTensor runs in the background, and the next stage may read a variable
        for value, result in zip(self.outputs, results, strict=True):
            tensors[value] = self.mesh.mark(result, value.axis)
