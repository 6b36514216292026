"""Finds the layers that can't work on a part of the batch, by trying the model on a few rows.

It runs on three rows, then on the last of those alone, and the two runs are compared layer by
layer. The shapes of the operations show a sum over the batch even where a gate of zero hides it
from the values; the values show the rest.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import torch

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.moves import whole
from tensor_parallel_keras.runtimes.torch.operations import ROWS, Log, Operation, crossing, tensors

Axes = tuple[int | None, ...]
"""For each tensor, the axis that has the rows."""


@dataclass(eq=False)
class Call:
    """One call of a layer. In the second run it has the first run's as `expected`."""

    layer: keras.Layer
    parent: "Call | None"
    expected: "Call | None"
    inputs: list[torch.Tensor]
    recomputed: bool = False
    """Whether the backward pass makes the call again, as under `remat`."""
    outputs: list[torch.Tensor] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    children: list["Call"] = field(default_factory=list)
    effects: list[torch.Tensor] = field(default_factory=list)
    """The values that it assigns to variables, and the losses that it adds."""
    axes: tuple[Axes, Axes] | None = None
    """Of the inputs and of the outputs."""
    problem: str = ""

    def all(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.all()


def try_rows(model: keras.Model, run: Callable[[slice], Any], fewer: int) -> Call:
    """`run` calls the model on a slice of the rows. Returns that call in the second run."""
    first = _Run(model, None, ROWS).of(lambda: run(slice(None)))
    return _Run(model, first, fewer).of(lambda: run(slice(ROWS - fewer, None)))


class _Run:
    def __init__(self, model: keras.Model, expected: Call | None, rows: int) -> None:
        self._layers, self._rows = private.layer_ids(model), rows
        self._call = self._root = Call(model, None, expected, [])
        self._log = Log()
        self._assigned: dict[int, torch.Tensor] = {}

    def of(self, run: Callable[[], Any]) -> Call:
        with (
            _leaving_no_trace(self._root.layer),
            private.intercepted_calls(self._layers, self._intercept),
            self._log,
        ):
            self._finish(self._root, run)
        return self._root

    def _intercept(self, layer: keras.Layer, run: Callable[..., Any], *given: Any) -> Any:
        args, kwargs = given
        parent, expected = self._call, None
        if parent.expected:
            expected = next(iter(parent.expected.children[len(parent.children) :]), None)
            if expected is None or expected.layer is not layer:
                parent.problem, expected = "it calls other layers on fewer rows", None
        call = Call(layer, parent, expected, tensors(given), private.in_a_checkpoint(_forget))
        parent.children.append(call)
        with self._log.to(None):
            if expected and not self._agree(expected.inputs, call.inputs):
                parent.problem = parent.problem or _DEPENDS
        return self._finish(call, lambda: run(*args, **kwargs))

    def _finish(self, call: Call, run: Callable[[], Any]) -> Any:
        self._note_assignments()
        outer, self._call = self._call, call
        try:
            with self._log.to(call.operations):
                result = run()
                self._log.note_results(tensors(result))
            self._note_assignments()
        finally:
            self._call = outer
        with self._log.to(None):
            call.outputs = tensors(result)
            call.effects += private.own_losses(call.layer)
            return self._judged(call, call.expected, result) if call.expected else result

    def _note_assignments(self) -> None:
        now = private.assigned_in_scope()
        self._call.effects += [v for key, v in now.items() if self._assigned.get(key) is not v]
        self._assigned = now

    def _judged(self, call: Call, expected: Call, result: Any) -> Any:
        """The run goes on from the first run's values, so that only this layer gets the blame."""
        call.problem = crossing(expected.operations, call.operations, self._rows) or call.problem
        if len(call.children) != len(expected.children):
            call.problem = call.problem or _DEPENDS
        shapes = [[each.shape for each in run.effects] for run in (expected, call)]
        if shapes[0] != shapes[1] or not self._agree(expected.effects, call.effects):
            call.problem = call.problem or "its losses or its state depend on the whole batch"
        if not self._agree(expected.outputs, call.outputs):
            call.problem = call.problem or _DEPENDS
        inputs = self._axes(expected.inputs, call.inputs)
        if (outputs := self._axes(expected.outputs, call.outputs)) is None:
            return result
        call.axes = None if inputs is None else (inputs, outputs)
        values = iter(map(self._last_rows, expected.outputs, outputs))

        def replaced(old: Any) -> Any:
            if not isinstance(old, torch.Tensor):
                return old
            new = next(values).clone()
            private.set_keras_mask(new, private.get_keras_mask(old))
            return new

        return keras.tree.map_structure(replaced, result)

    def _axes(self, larger: list[torch.Tensor], smaller: list[torch.Tensor]) -> Axes | None:
        if [each.ndim for each in larger] != [each.ndim for each in smaller]:
            return None
        found = []
        for a, b in zip(larger, smaller, strict=True):
            axes = [axis for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]]
            if len(axes) > 1 or any(a.shape[i] * self._rows != b.shape[i] * ROWS for i in axes):
                return None
            found.append(axes[0] if axes else None)
        return tuple(found)

    def _last_rows(self, tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
        if axis is None:
            return tensor
        length = tensor.shape[axis] // ROWS * self._rows
        return tensor.narrow(axis, tensor.shape[axis] - length, length)

    def _agree(self, larger: list[torch.Tensor], smaller: list[torch.Tensor]) -> bool:
        if (axes := self._axes(larger, smaller)) is None:
            return False
        with torch.no_grad():
            return all(map(_close, map(self._last_rows, larger, axes), smaller))


_DEPENDS = "its result for a row depends on the rest of the batch"


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Too strict a test costs only speed: the layer then gets the whole batch."""
    a, b = whole(a), whole(b)
    if a.dtype != b.dtype or not a.is_floating_point():
        return a.dtype == b.dtype and torch.equal(a, b)
    eps = torch.finfo(a.dtype).eps
    tolerance = min(256 * eps, eps**0.5)
    scale = float(a.abs().nan_to_num(0, 0, 0).double().mean().nan_to_num(0))
    return torch.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)


def _forget(tensor: object) -> None:
    """No backward pass follows."""


@contextmanager
def _leaving_no_trace(model: keras.Model) -> Iterator[None]:
    """Variables, torch's buffers and the global generators end as they began."""
    buffers = [(each, each.clone()) for each in model.buffers()]
    states, device = (random.getstate(), np.random.get_state()), torch.device(private.get_device())
    try:
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device]),
            keras.StatelessScope(collect_losses=True),
            torch.autograd.graph.saved_tensors_hooks(_forget, _forget),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for buffer, before in buffers:
            buffer.detach().copy_(before)
