"""One folder per framework, behind the interfaces here. Only `with_keras` in each needs Keras.

A script's probe loads this package where there may be no NumPy.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, cast

from parity.core.axes import BACKENDS

if TYPE_CHECKING:
    import numpy as np

    from parity.core.pieces import Piece

Tensors = Mapping[str, Any]
Function = Callable[[Tensors], Tensors]


class Framework(Protocol):
    """What each folder's `tensors` defines: tensors, autodiff and the compiler."""

    NAME: str
    A_PROCESS_PER_RANK: bool
    RUNS_AS_WRITTEN: bool
    """Whether its operations can be rounded at random without tracing the function."""
    WIDENS_CASTS: bool
    """Whether `in_exact_float64` works on it."""

    def owns(self, value: Any) -> bool: ...

    def from_numpy(self, array: np.ndarray) -> Any:
        """A tensor that shares no memory with the array."""

    def zeros_like(self, tensor: Any) -> Any: ...

    def like(self, tensor: Any, array: np.ndarray) -> Any:
        """The array as a tensor that is placed, and sharded, as `tensor` is."""

    def pieces(self, tensor: Any) -> list[Piece]:
        """What each rank in this process holds of it now. It seldom needs a collective."""

    def gathered(self, tensor: Any) -> Any:
        """The tensor with what other processes hold of it. Every process must call this."""

    def wait(self, tensors: Tensors) -> None:
        """Return once these have been computed."""

    def process(self) -> tuple[int, int] | None:
        """This process's rank and the world size, if it has joined others."""

    def most_ranks(self) -> int:
        """How many it can run here. Where they share a process, each needs a device."""

    def float64(self) -> AbstractContextManager[Any]:
        """Inside, float64 tensors stay float64."""

    def compiled(self, function: Function) -> Function:
        """The order of the inputs and of the outputs is kept."""

    def as_keras_runs(self, function: Function) -> Function:
        """In the way that Keras runs a model on this backend's CPU by default."""

    def jvp(self, function: Function, at: Tensors, tangents: Tensors) -> Tensors: ...

    def vjp(self, function: Function, at: Tensors, cotangents: Tensors) -> Tensors: ...


class Process(Protocol):
    """What each folder's `process` defines: the framework's global state."""

    def configure(self) -> None:
        """Set up a new worker, with a CPU device for each rank that may live in it."""

    def gpus(self) -> int:
        """How many it can see."""

    def can_fork(self) -> bool:
        """Whether a copy of a new worker can serve as a rank."""

    def settings(self) -> dict[str, object]:
        """The global settings that a case might change."""

    def seed(self, seed: int) -> None: ...

    def clear(self) -> None:
        """Forget what an earlier case traced or compiled."""


def load(name: str) -> Framework:
    return cast(Framework, importlib.import_module(f"{__name__}.{name}.tensors"))


def randomly_rounded(name: str, function: Function) -> Callable[[Tensors, int], Tensors]:
    """The function with a second argument: a seed for rounding each operation's results."""
    return importlib.import_module(f"{__name__}.{name}.rounding").function(function)


def in_exact_float64(name: str, function: Function) -> Function:
    """With its own casts to narrower floats widened. It raises if something rounds all the same."""
    return importlib.import_module(f"{__name__}.{name}.exact").function(function)


def this_process() -> Process:
    """Of the one framework that a worker serves."""
    name = os.environ["KERAS_BACKEND"]
    return cast(Process, importlib.import_module(f"{__name__}.{name}.process"))


def imported() -> list[Framework]:
    """Those whose framework the process has imported already."""
    return [load(name) for name in BACKENDS if sys.modules.get(name)]


def owner(value: Any) -> Framework | None:
    return next((each for each in imported() if each.owns(value)), None)


def unwrapped(value: Any) -> Any:
    """A Keras variable's tensor; anything else as it is."""
    variable = getattr(sys.modules.get("keras"), "Variable", ())
    return value.value if isinstance(value, variable) else value


def pieces(value: Any, gather: bool = False) -> list[Piece]:
    """Of any framework's tensor, an array or a number. With `gather`, they are all of it."""
    import numpy as np

    from parity.core.pieces import Piece

    value = unwrapped(value)
    if framework := owner(value):
        return framework.pieces(framework.gathered(value) if gather else value)
    array = np.array(value)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"a {type(value).__name__} is not a tensor")
    rank, _ = next(filter(None, (each.process() for each in imported())), (0, 1))
    return [Piece(rank, array)]


def whole(value: Any) -> np.ndarray:
    """The first replica's value. It may need a collective."""
    from parity.core.pieces import join

    if (array := (joined := join(pieces(value, gather=True))).first) is None:
        raise ValueError(f"it {joined.problem or 'is on no device of this process'}")
    return array
