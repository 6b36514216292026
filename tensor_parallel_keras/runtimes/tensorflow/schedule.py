"""Decide how each node of a graph is split, and group the nodes into stages that run in turn."""

import enum
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow import private, rules
from tensor_parallel_keras.runtimes.tensorflow.graph import READ, Graph, Node, Value

BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
VIEWS = (READ, "Cast", "Transpose", *rules.RESHAPES)


class Place(enum.IntEnum):
    ORDINARY = 0
    """Outside DTensor, on whole tensors."""
    MESH = 1
    DEFERRED = 2
    """Decided as it runs: a branch on the mesh, or an op whose shapes depend on the data."""


@dataclass(eq=False)
class Task:
    node: Node
    signature: rules.Signature | None
    place: Place | None = None
    """None for a node that runs wherever its inputs are."""
    wants: list[int | None] = field(default_factory=list)
    """The axis along which it takes each input."""
    after: list["Task"] = field(default_factory=list)
    """The tasks whose effects must come first."""
    stage: int = 0


@dataclass(frozen=True)
class Stage:
    place: Place
    tasks: list[Task]


def schedule(graph: Graph, world_size: int, defer: bool) -> list[Stage]:
    """Sets the axis of every value too. `defer` allows the place `DEFERRED`."""
    tasks = [Task(node, rules.signature(node)) for node in _needed(graph)]
    for task in tasks:
        _follow_inputs(task, world_size, defer)
    _follow_consumers(tasks, graph.outputs, world_size)
    _order_effects(tasks)

    made: dict[Value, int] = {}
    stages: dict[int, list[Task]] = defaultdict(list)
    for task in tasks:
        earlier = [made.get(value, 0) for value in task.node.inputs]
        task.stage = max([0, *earlier, *(other.stage for other in task.after)])
        allowed = (Place.ORDINARY, Place.MESH) if task.place is None else (task.place,)
        while task.stage % len(Place) not in allowed:
            task.stage += 1
        made |= dict.fromkeys(task.node.outputs, task.stage)
        stages[task.stage].append(task)
    return [Stage(Place(index % len(Place)), stages[index]) for index in sorted(stages)]


def has_effects(node: Node) -> bool:
    return node.op != READ and private.is_stateful(node.op)


def _needed(graph: Graph) -> list[Node]:
    used, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if has_effects(node) or used.intersection(node.outputs):
            used.update(node.inputs)
            nodes.append(node)
    return nodes[::-1]


def _follow_inputs(task: Task, world_size: int, defer: bool) -> None:
    """Split the node as one of its inputs is split already: a weight, or else the largest."""
    node = task.node
    task.wants = [None] * len(node.inputs)
    on_mesh = [value for value in node.inputs if value.stored or value.axis is not None]
    if task.signature is None:
        branch = node.op in BRANCHES and any(value.stored or value.weight for value in on_mesh)
        unsized = node.op in rules.RULES and not all(v.static for v in node.inputs + node.outputs)
        waits = defer and on_mesh and (branch or unsized)
        task.place = Place.DEFERRED if waits else Place.ORDINARY
    elif on_mesh and on_mesh[0].stored:
        _split(task, on_mesh[0].axis)
    else:
        offers = [
            (value.weight, value.shape.num_elements(), labels[value.axis])
            for value, labels in zip(node.inputs, task.signature.inputs, strict=False)
            if value.axis is not None and _divides(task, labels[value.axis], world_size)
        ]
        if offers:
            _split(task, max(offers, key=lambda offer: offer[:2])[2])
    for output in node.outputs:
        output.weight = output.axis is not None and _is_like_a_weight(node, output)


def _is_like_a_weight(node: Node, output: Value) -> bool:
    weights = [value for value in node.inputs if value.weight]
    if node.op in VIEWS:
        return bool(weights)
    return node.op not in rules.PRODUCTS and any(v.shape == output.shape for v in weights)


def _follow_consumers(tasks: Sequence[Task], outputs: Sequence[Value], world_size: int) -> None:
    """Compute in shards what is only ever used in shards, such as a weight's gradient."""
    wanted: dict[Value, set[int | None]] = defaultdict(set, {value: {None} for value in outputs})
    for task in reversed(tasks):
        if task.place is None and task.signature and len(task.node.outputs) == 1:
            axes = list(wanted[task.node.outputs[0]])
            if len(axes) == 1 and axes[0] is not None:
                label = task.signature.outputs[0][axes[0]]
                if _divides(task, label, world_size):
                    _split(task, label)
        for value, axis in zip(task.node.inputs, task.wants, strict=True):
            wanted[value].add(axis)


def _divides(task: Task, label: Hashable, world_size: int) -> bool:
    assert task.signature
    labelled = [
        *zip(task.node.inputs, task.signature.inputs, strict=False),
        *zip(task.node.outputs, task.signature.outputs, strict=True),
    ]
    sizes = [value.shape[labels.index(label)] for value, labels in labelled if label in labels]
    return label is not None and all(size % world_size == 0 for size in sizes)


def _split(task: Task, label: Hashable) -> None:
    def axis(labels: rules.Labels) -> int | None:
        return labels.index(label) if label is not None and label in labels else None

    assert task.signature
    task.place = Place.MESH
    task.wants[: len(task.signature.inputs)] = map(axis, task.signature.inputs)
    for output, labels in zip(task.node.outputs, task.signature.outputs, strict=True):
        output.axis = axis(labels)


def _order_effects(tasks: Sequence[Task]) -> None:
    """Keep the program's order around each write to a resource, and among all other effects."""
    writer: dict[Value | None, Task] = {}
    readers: dict[Value | None, list[Task]] = defaultdict(list)
    for task in tasks:
        node = task.node
        resources: list[Value | None] = [v for v in node.inputs if v.dtype == tf.resource]
        if not resources and has_effects(node):
            resources = [None]
        for resource in dict.fromkeys(resources):
            if resource in writer:
                task.after.append(writer[resource])
            if resource is None or resource in node.writes:
                task.after += readers.pop(resource, [])
                writer[resource] = task
            else:
                readers[resource].append(task)
