"""Each framework's tensors, autodiff and compiler, behind one interface. None needs Keras."""

import importlib
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

import numpy as np

from parity.axes import BACKENDS

Tensors = Mapping[str, Any]
Function = Callable[[Tensors], Tensors]


class Backend(Protocol):
    """What each module of this package defines."""

    NAME: str
    A_PROCESS_PER_RANK: bool

    def owns(self, value: Any) -> bool: ...

    def from_numpy(self, array: np.ndarray) -> Any:
        """A tensor that shares no memory with the array."""

    def zeros_like(self, tensor: Any) -> Any: ...

    def like(self, tensor: Any, array: np.ndarray) -> Any:
        """The array as a tensor that is placed, and sharded, as `tensor` is."""

    def copies(self, tensor: Any) -> list[np.ndarray]:
        """The whole value, once for each replica in this process. It may need a collective."""

    def wait(self, tensors: Tensors) -> None:
        """Return once these have been computed."""

    def process(self) -> tuple[int, int] | None:
        """This process's rank and the world size, if it has joined others."""

    def float64(self) -> AbstractContextManager[Any]:
        """Inside, float64 tensors stay float64."""

    def compiled(self, function: Function) -> Function:
        """The order of the inputs and of the outputs is kept."""

    def as_keras_runs(self, function: Function) -> Function:
        """In the way that Keras runs a model on this backend's CPU by default."""

    def jvp(self, function: Function, at: Tensors, tangents: Tensors) -> Tensors: ...

    def vjp(self, function: Function, at: Tensors, cotangents: Tensors) -> Tensors: ...


def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def imported() -> list[Backend]:
    """Those whose framework the process has imported already."""
    return [load(name) for name in BACKENDS if sys.modules.get(name)]


def owner(value: Any) -> Backend | None:
    return next((backend for backend in imported() if backend.owns(value)), None)


def unwrapped(value: Any) -> Any:
    """A Keras variable's tensor; anything else as it is."""
    variable = getattr(sys.modules.get("keras"), "Variable", ())
    return value.value if isinstance(value, variable) else value


def copies(value: Any) -> list[np.ndarray]:
    """Any framework's tensor, an array or a number, as one array for each local replica."""
    value = unwrapped(value)
    if backend := owner(value):
        return backend.copies(value)
    array = np.array(value)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"a {type(value).__name__} is not a tensor")
    return [array]


def distinct(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Just the first if all are the same to the bit, else all of them."""
    first, *others = arrays
    same = all(
        (each.shape, each.dtype) == (first.shape, first.dtype) and each.tobytes() == first.tobytes()
        for each in others
    )
    return [first] if same else arrays
