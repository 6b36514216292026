"""Calls a user's function of named tensors: NumPy in, NumPy out."""

import contextlib
import statistics
import time
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from parity.errors import CaseError
from parity.functions import backends
from parity.functions.backends import Function, Tensors
from parity.jobs import Job
from parity.running.sides import Arrays
from parity.trace import is_float, is_whole
from parity.workers.process import WorkerError

_TIMED_CALLS = 3


class Caller:
    """One side. Every call gets fresh tensors, and starts from the same random state.

    In the mode `auto`, the function runs as it is written, unless it is `traceable`.
    """

    def __init__(self, job: Job, function: Function, what: str, traceable: bool = False) -> None:
        self._backend = backends.load(job.backend)
        self._what = what
        self._seed = job.seed_for("functions")
        traced = traceable and job.mode != "eager"
        self._plain = self._backend.as_keras_runs(function) if traced else function
        self._function = self._backend.compiled(function) if job.mode == "compiled" else self._plain
        self._outputs: Tensors = {}

    def compute(self, arrays: Arrays, float64: bool = False, reseed: int = 0) -> list[str]:
        """Call the function, and return the names of its outputs."""
        # The float64 run stands for the true value, so it needs no compiling of its own.
        function = self._plain if float64 else self._function
        with self._backend.float64() if float64 else contextlib.nullcontext():
            self._outputs = named(function(self._prepare(arrays, reseed)), self._what)
        return list(self._outputs)

    def fetch(self, names: Iterable[str]) -> dict[str, list[np.ndarray]]:
        """Each local replica of these outputs of the last call. None has no replicas."""
        outputs, self._outputs = self._outputs, {}
        fetched = {}
        for name in names:
            try:
                fetched[name] = [] if outputs[name] is None else backends.copies(outputs[name])
            except (TypeError, ValueError) as error:
                raise CaseError(f"{self._what}'s {name!r} can't be read: {error}") from None
        return fetched

    def __call__(
        self, arrays: Arrays, float64: bool = False, reseed: int = 0
    ) -> dict[str, np.ndarray | None]:
        fetched = self.fetch(self.compute(arrays, float64, reseed))
        return {name: copies[0] if copies else None for name, copies in fetched.items()}

    def seconds(self, arrays: Arrays) -> float:
        """The median time of a call, once an earlier one has warmed the function up."""
        times = []
        tensors = [self._prepare(arrays) for _ in range(_TIMED_CALLS)]
        while tensors:
            started = time.perf_counter()
            self._backend.wait(self._function(tensors.pop()))
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def _prepare(self, arrays: Arrays, reseed: int = 0) -> Tensors:
        import keras

        keras.utils.set_random_seed(self._seed ^ reseed)
        return {name: self._backend.from_numpy(array) for name, array in arrays.items()}


def brief(error: Exception) -> str:
    """An exception in a line, to go inside a sentence."""
    line = next(iter(str(error).strip().splitlines()), "")[:200].rstrip(".")
    return line if isinstance(error, WorkerError) else f"{type(error).__name__}: {line}"


def named(outputs: Any, what: str) -> Tensors:
    if not isinstance(outputs, Mapping) or not all(isinstance(name, str) for name in outputs):
        found = "other keys" if isinstance(outputs, Mapping) else type(outputs).__name__
        raise CaseError(f"{what} must return a dict of tensors by name, and it returned {found}")
    return outputs


def supplied(tensors: Any) -> Arrays:
    """A subject's `tensors` as arrays."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise CaseError("`tensors` must be a dict of NumPy arrays by name")
    arrays = {}
    for name, value in tensors.items():
        try:
            arrays[name] = backends.copies(value)[0]
        except (TypeError, ValueError) as error:
            raise CaseError(f"tensors[{name!r}] is not an array of numbers: {error}") from None
    return arrays


def nudgeable(arrays: Arrays) -> frozenset[str]:
    return frozenset(name for name, array in arrays.items() if not is_whole(array))


def cast(arrays: Arrays, dtype: str) -> Arrays:
    """The floats in that dtype, or in the compute dtype of that policy."""
    name = dtype.removeprefix("mixed_")
    real = np.dtype(getattr(ml_dtypes, name, name))
    complex_ = np.complex128 if name == "float64" else np.complex64
    with np.errstate(over="ignore"):
        return {
            key: array.astype(complex_ if array.dtype.kind == "c" else real)
            if is_float(array)
            else array
            for key, array in arrays.items()
        }
