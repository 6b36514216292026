"""The float64 twin's part in the floors, and how far it can be trusted."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity.errors import UsageError
from parity.judge.floors import Calibration, Floor, distance, nudged
from parity.running.sides import Batch, Experiment, State
from parity.spill import stored
from parity.trace import Key, Trace, first_copy, is_float, widened

_PARTLY = (
    "The twin is not float64 throughout, so it is not taken for the truth: it counts as one more "
    "nudged run."
)


class TwinRuns:
    """Builds the twin when it is first needed, and gives it up once it has failed."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._twin: Any = None
        self._tried = self._exact = False
        self.notes: list[str] = []

    def calibrate(self, nudges: Calibration, state: State, batch: Batch, observed: Trace) -> None:
        """Add the twin's run from `state` to the nudged ones."""
        if (trace := self._trace(nudges, state, batch, observed)) is None:
            return
        # One that is only partly float64 shows real rounding, but not what is truly zero.
        (nudges.add_twin if self._exact else nudges.add)(trace)
        for key in observed.keys() - trace.keys():
            in_training = key._replace(name=key.name.replace("output", "output (training)", 1))
            nudges.add_pair(key, observed.get(in_training), trace.get(in_training))

    def drop(self) -> None:
        """After the last step."""
        self._twin = None

    def _trace(
        self, nudges: Calibration, state: State, batch: Batch, observed: Trace
    ) -> Trace | None:
        first, self._tried = not self._tried, True
        try:
            if first:
                self._twin = self._experiment.twin()
            if self._twin is None:
                return None
            batch = in_float64(batch)
            self._twin.load(state)
            trace: Trace = self._twin.observe(batch).trace
            if not _draws_differ(observed, trace, nudges.floors()):
                if first:
                    self._exact = self._is_float64(state, batch, trace)
                    self.notes += [] if self._exact else [_PARTLY]
                self._twin.unload()
                return trace
            why = "it draws other random numbers, or computes something else"
        except UsageError:
            raise
        except Exception as error:
            why = f"it raised {type(error).__name__}"
        self._twin = None
        self.notes.append(f"The float64 twin was not used ({why}); the nudges set the floors.")
        return None

    def _is_float64(self, state: State, batch: Batch, base: Trace) -> bool:
        """A nudge of 1e-10 moves the outputs in proportion only if nothing rounds it away."""
        keys = [key for key in base if key.check == "forward" and key.name.startswith("output")]
        slopes = []
        for size in (1e-10, 1e-7):
            weights = nudged(state.weights, state.weights, size, 0, in_float64=True)
            self._twin.load(replace(state, weights=weights))
            del weights
            trace = self._twin.probe(nudged(batch, self._experiment.inputs.nudged, size, 1)).trace
            slopes.append([(_wide(trace[key]) - _wide(base[key])) / size for key in keys])
            del trace
        return all(
            distance(a, b).two <= 0.01 * distance(b).two for a, b in zip(*slopes, strict=True)
        )


def in_float64(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return stored((n, widened(each) if is_float(each) else each) for n, each in arrays.items())


def _wide(value: Any) -> np.ndarray:
    return widened(np.asarray(value))


def _draws_differ(reference: Trace, twin: Trace, floors: Mapping[Key, Floor]) -> bool:
    for key, floor in floors.items():
        ours, theirs = first_copy(reference[key]), first_copy(twin.get(key))
        if key.check == "forward" and ours is not None and theirs is not None:
            if ours.shape != theirs.shape:
                return True
            if distance(ours, theirs).two > max(4 * floor.two, 1e-3 * distance(ours).two):
                return True
    return False
