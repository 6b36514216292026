"""A graph, compiled for one mesh and for inputs of given shapes and layouts."""

import contextlib
import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tensor_parallel_keras.runtimes.tensorflow.graph import Graph, Value
from tensor_parallel_keras.runtimes.tensorflow.mesh import Mesh, Store, home_of, whole
from tensor_parallel_keras.runtimes.tensorflow.private import Function
from tensor_parallel_keras.runtimes.tensorflow.schedule import VIEWS, Place, Stage, schedule
from tensor_parallel_keras.runtimes.tensorflow.stages import (
    Step,
    Tensors,
    collectives_of,
    compile_stage,
    tensor_of,
)

RunDeferred = Callable[[Stage, dict[str, Function], Tensors], None]
_state = threading.local()


@dataclass(frozen=True)
class Traffic:
    """What passed between the ranks, leaving out results that were made whole for the caller."""

    counts: Counter[str] = field(default_factory=Counter)
    gathered: set[str] = field(default_factory=set)
    """The names of the split variables that were made whole."""


@contextlib.contextmanager
def watch_traffic() -> Iterator[Traffic]:
    outer, _state.traffic = getattr(_state, "traffic", None), Traffic()
    try:
        yield _state.traffic
    finally:
        _state.traffic = outer


class Program:
    def __init__(
        self, graph: Graph, mesh: Mesh, run_deferred: RunDeferred | None, exact: bool = False
    ) -> None:
        """If `exact`, Grappler rewrites the ordinary stages, as it would on one device."""
        self._mesh, self._functions = mesh, graph.functions
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self.stages = schedule(graph, mesh.size, defer=run_deferred is not None)
        self._steps: list[tuple[Step, set[Value]]] = []
        kept = set(graph.outputs)
        for stage in reversed(self.stages):
            if run_deferred and stage.place is Place.DEFERRED:
                step: Step = functools.partial(run_deferred, stage, graph.functions)
            else:
                step = compile_stage(stage, mesh, kept, exact)
            last_used = {value for task in stage.tasks for value in task.node.inputs} - kept
            self._steps.insert(0, (step, last_used))
            kept |= last_used

        self._views = {value: index for index, value in enumerate(graph.inputs) if value.weight}
        """For a split input, or the same entries cast or rearranged, that input's position."""
        self._gathers: dict[int, str] = {}
        """For the position of a split input that is made whole, an op that needs it so."""
        for stage in self.stages:
            if stage.place is not Place.DEFERRED:
                self._trace_weights(stage)

    def _trace_weights(self, stage: Stage) -> None:
        for task in stage.tasks:
            for value, axis in zip(task.node.inputs, task.wants, strict=True):
                if value in self._views and axis != value.axis:
                    self._gathers[self._views[value]] = task.node.op
                elif value in self._views and task.node.op in VIEWS:
                    self._views[task.node.outputs[0]] = self._views[value]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        tensors = dict(zip(self._inputs, inputs, strict=True))
        for step, last_used in self._steps:
            step(tensors)
            for value, index in self._views.items():
                if value in tensors and not value.stored:
                    self._mesh.mark(tensors[value], value.axis, _source(inputs[index]))
            for value in last_used:
                tensors.pop(value, None)
        self._report(inputs)

        # A tape knows tensors by identity, so no result may be an input or another result.
        seen, results = set(self._inputs), []
        for value in self._outputs:
            tensor = tensor_of(value, tensors)
            if home_of(tensor) and not value.weight:
                tensor = whole(tensor)
            elif value in seen and value.dtype != tf.resource:
                tensor = self._copy(tensor, value)
            seen.add(value)
            results.append(tensor)
        return results

    def _copy(self, tensor: Any, value: Value) -> Any:
        if not value.weight:
            return tf.identity(tensor)
        copy = self._mesh.pack(self._mesh.cut(tensor, value.axis), value.axis)
        return self._mesh.mark(copy, value.axis, _source(tensor))

    def _report(self, inputs: Sequence[Any]) -> None:
        gathered = {s: op for index, op in self._gathers.items() if (s := _source(inputs[index]))}
        if broken := [f"{store.name} (for {op})" for store, op in gathered.items() if store.split]:
            warnings.warn(
                "These weights are planned as split, but an operation needs them whole, so they"
                f" are gathered: {', '.join(broken)}. The results are the same.",
                stacklevel=1,
            )
        if traffic := getattr(_state, "traffic", None):
            traffic.gathered.update(store.name for store in gathered)
            for step, _ in self._steps:
                traffic.counts.update(collectives_of(step))


def _source(tensor: Any) -> Store | None:
    home = home_of(tensor)
    return (home.store or home.source) if home else None
