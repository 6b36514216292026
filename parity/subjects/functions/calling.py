"""A user's function of named tensors as a side: NumPy in, NumPy out, and no variables."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from parity import frameworks
from parity.core.arrays import is_float
from parity.core.errors import CaseError
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.pieces import Piece, join
from parity.core.sides import Batch, GivenState, Observation, Remarks, State, Trace
from parity.frameworks import Function, Tensors
from parity.frameworks.keras import lazy

_TIMED_CALLS = 3


class FunctionSide:
    """Every call gets fresh tensors, and starts from the same random state.

    In the mode `auto`, the function runs as it is written, unless it is `traceable`.
    """

    def __init__(
        self,
        job: Job,
        function: Function,
        what: str,
        key_of: Callable[[str], Key],
        float64: bool = False,
        traceable: bool = False,
        exact: bool = False,
    ) -> None:
        self._framework = frameworks.load(job.backend)
        self._what, self._key_of, self._float64 = what, key_of, float64
        self._seed = job.seed_for("functions")

        def checked(tensors: Tensors) -> Tensors:
            return named(function(tensors), what)

        self._as_written: Function = checked
        self._function: Function = checked
        # The float64 run stands for the true value, so it needs no compiling of its own.
        if exact:
            self._function = frameworks.in_exact_float64(job.backend, checked)
        elif job.mode == "compiled" and not float64:
            self._function = self._framework.compiled(checked)
        elif traceable and job.mode != "eager":
            self._function = self._framework.as_keras_runs(checked)

    def observe(self, batch: Batch) -> Observation[Any]:
        return Observation(self.call(batch))

    def call(self, batch: Batch, reseed: int = 0) -> dict[Key, list[Piece] | None]:
        precision = self._framework.float64 if self._float64 else contextlib.nullcontext
        with precision(), lazy.seeded(self._seed ^ reseed):
            outputs = self._run(self._tensors(batch))
        found = {}
        for name in sorted(outputs):  # reading may be a collective, so every rank keeps one order
            try:
                found[name] = None if outputs[name] is None else frameworks.pieces(outputs[name])
            except (TypeError, ValueError) as error:
                raise CaseError(f"{self._what}'s {name!r} can't be read: {error}") from None
        return {self._key_of(name): found[name] for name in outputs}

    def seconds(self, batch: Batch) -> float:
        """The median time of a call, once an earlier one has warmed the function up."""
        times = []
        tensors = [self._tensors(batch) for _ in range(_TIMED_CALLS)]
        while tensors:
            started = time.perf_counter()
            self._framework.wait(self._function(tensors.pop()))
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def state(self) -> State:
        return {}

    def step(self, batch: Batch) -> Trace:
        return {}

    def remarks(self) -> Remarks:
        return Remarks()

    def holdings(self) -> None:
        """A function has no weights whose placement could be read."""

    def _run(self, tensors: Tensors) -> Tensors:
        return self._function(tensors)

    def _tensors(self, batch: Batch) -> Tensors:
        return {name: self._framework.from_numpy(array) for name, array in batch.items()}


class FunctionReference(FunctionSide):
    adaptive = scales_loss = False
    random = False
    _rounding_seed = 0

    def round_randomly(self, seed: int) -> None:
        self._rounding_seed = seed

    def _run(self, tensors: Tensors) -> Tensors:
        seed = self._rounding_seed
        return self._rounded(tensors, seed) if seed else self._function(tensors)

    @functools.cached_property
    def _rounded(self) -> Callable[[Tensors, int], Tensors]:
        if self.random and not self._framework.RUNS_AS_WRITTEN:
            raise CaseError("once traced, it would draw other random numbers")
        return frameworks.randomly_rounded(self._framework.NAME, self._as_written)

    def observe(self, batch: Batch, reseed: int = 0) -> Observation[np.ndarray | None]:
        return Observation({key: join(v).first for key, v in self.call(batch, reseed).items()})

    def probe(self, batch: Batch) -> Observation[np.ndarray | None]:
        return self.observe(batch)

    def load(self, state: GivenState) -> None:
        """It has no variables, so this and the next two have nothing to do."""

    def unload(self) -> None: ...

    def apply(self, gradients: Trace) -> None: ...


def named(outputs: Any, what: str) -> Tensors:
    if not isinstance(outputs, Mapping) or not all(isinstance(name, str) for name in outputs):
        found = "other keys" if isinstance(outputs, Mapping) else type(outputs).__name__
        raise CaseError(f"{what} must return a dict of tensors by name, and it returned {found}")
    return outputs


def supplied(tensors: Any) -> Batch:
    """A subject's `tensors` as arrays."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise CaseError("`tensors` must be a dict of NumPy arrays by name")
    arrays = {}
    for name, value in tensors.items():
        try:
            arrays[name] = frameworks.whole(value)
        except (TypeError, ValueError) as error:
            raise CaseError(f"tensors[{name!r}] is not an array of numbers: {error}") from None
    return arrays


def cast(arrays: Batch, dtype: str) -> Batch:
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
