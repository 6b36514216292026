"""A log of torch's operations, and which of them go across the rows of a batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import torch
from torch.overrides import TorchFunctionMode

ROWS = 3
"""In the larger of two runs. An axis whose length differs between them has the rows."""

_TAKES_ONLY_A_DTYPE = {
    "new_empty",
    "new_full",
    "new_ones",
    "new_tensor",
    "new_zeros",
    "to",
    "type_as",
}
_DRAWS = ("bernoulli", "dropout", "multinomial", "normal", "poisson", "rand", "sample", "uniform")
_ALONG_AN_AXIS = {
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "cumprod", "sort", "argsort"), 1),
    **dict.fromkeys(("flip", "gather", "index_select"), 1),
    **dict.fromkeys(("roll", "take_along_dim"), 2),
}
"""The position of the argument that names the axis."""
_READS = ("__bool__", "item")
_OWN_GRADIENT = "a custom gradient"


@dataclass(frozen=True)
class Operation:
    name: str
    inputs: Sequence[torch.Size] = ()
    outputs: Sequence[torch.Size] = ()
    along: Sequence[int] = ()
    """The axes of its first input along which it mixes entries."""


class Log(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._operations: list[Operation] | None = None
        self._seen: set[object] = set()
        self._constants: dict[int, torch.Tensor] = {}

    @contextmanager
    def to(self, operations: list[Operation] | None) -> Iterator[None]:
        outer, self._operations = self._operations, operations
        try:
            yield
        finally:
            self._operations = outer

    def note_results(self, results: list[torch.Tensor]) -> None:
        """A custom gradient is no operation that a mode sees, but its results tell of it."""
        operations = self._operations
        with self.to(None):
            for node in (each.grad_fn for each in results):
                if node and "CustomGradient" in node.name() and node not in self._seen:
                    self._seen.add(node)
                    if operations is not None:
                        operations.append(Operation(_OWN_GRADIENT))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        inputs, outputs = tensors((args, kwargs)), tensors(result)
        constant = self._note_constants(name, inputs, outputs)
        if self._operations is not None and (outputs or (name in _READS and not constant)):
            self.note_results(inputs)
            taken, given = ([each.shape for each in group] for group in (inputs, outputs))
            self._operations.append(Operation(name, taken, given, _along(name, args, kwargs)))
        return result

    def _note_constants(
        self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> bool:
        """Scalars made from Python's numbers alone, such as the counter of a recurrent loop.

        A branch on any other tensor may go another way in a later step than it did in the trial.
        """
        if all(id(each) in self._constants for each in inputs) and not _draws(name):
            self._constants |= {id(each): each for each in outputs if not each.ndim}
            return True
        for each in (*outputs, *inputs[: name == "__setitem__"]):  # changed in place
            self._constants.pop(id(each), None)
        return False


def tensors(nest: Any) -> list[torch.Tensor]:
    return [each for each in keras.tree.flatten(nest) if isinstance(each, torch.Tensor)]


def crossing(larger: Sequence[Operation], smaller: Sequence[Operation], rows: int) -> str:
    """Why these operations need the whole batch, or nothing. The smaller run had `rows` rows."""
    if [each.name for each in larger] != [each.name for each in smaller]:
        return "it runs other operations on fewer rows"
    reasons = (_reason(a, b, rows) for a, b in zip(larger, smaller, strict=True))
    return next(filter(None, reasons), "")


def _reason(a: Operation, b: Operation, rows: int) -> str:
    if a.name == _OWN_GRADIENT:
        return "its custom gradient may go across the batch"
    if a.name in _READS:
        return "it branches on the value of a tensor"
    if a.inputs == b.inputs and a.outputs == b.outputs:
        return ""
    if _draws(a.name):
        return "it draws random numbers for each row"
    reduces = a.outputs == b.outputs and a.name not in _TAKES_ONLY_A_DTYPE
    along = any(a.inputs[0][axis:][:1] != b.inputs[0][axis:][:1] for axis in a.along)
    if reduces or along or not all(map(_in_step, a.outputs, b.outputs, [rows] * len(a.outputs))):
        return f"it takes `{a.name}` across the batch"
    return ""


def _draws(name: str) -> bool:
    return any(word in name for word in _DRAWS)


def _in_step(larger: torch.Size, smaller: torch.Size, rows: int) -> bool:
    """Whether no more than one axis has the rows, and each row has as much of it."""
    lengths = [(a, b) for a, b in zip(larger, smaller, strict=False) if a != b]
    return len(lengths) < 2 and all(a * rows == b * ROWS for a, b in lengths)


def _along(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    if (position := _ALONG_AN_AXIS.get(name)) is None:
        return []
    given = kwargs.get("dim", kwargs.get("dims", args[position : position + 1]))
    return [axis for axis in keras.tree.flatten(given) if isinstance(axis, int)]
