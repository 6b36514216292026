"""Whether micro-batches should give what one pass does. It asks the reference alone."""

import functools

import numpy as np

from parity.calibrate.expectation import Expectation
from parity.calibrate.twin import in_float64
from parity.core.arrays import eps_of, identical, is_float, widened
from parity.core.errors import in_a_sentence
from parity.core.keys import LOSS, Key
from parity.core.sides import Batch, Experiment, State, Trace, Twin
from parity.judge.constants import K
from parity.judge.floors import distance
from parity.subjects.keras.accumulation import micro_batches

_CAUSES = (
    "as with batch statistics, a loss that is a sum or couples samples, or a mean over masks or "
    "sample weights that differ between micro-batches"
)


class OnePass:
    def __init__(self, experiment: Experiment, start: State, count: int) -> None:
        self._experiment, self._start, self._count = experiment, start, count

    def objection(self, expectation: Expectation) -> str:
        """Why they differ on this step's batch; empty if they don't."""
        if moved := self._moved_by_a_pass(expectation):
            return f"every pass changes {moved[0].name}"
        side, floors_allowed = self._side
        batch = expectation.batch
        if side is not self._experiment.reference:
            batch = in_float64(batch)
        side.load(self._start)
        try:
            whole = side.observe(batch).trace
            try:
                mean = self._mean(side, batch)
            except Exception as error:
                return f"on a micro-batch the reference raises {in_a_sentence(error)}"
        finally:
            side.unload()
        floors = expectation.observed.floors
        for key, value in mean.items():
            expected = whole.get(key)
            if expected is None or key not in floors:
                continue
            if distance(value, widened(expected)).two > floors_allowed * floors[key].two:
                what = "loss" if key == LOSS else f"gradient of {key.name}"
                return f"the reference's own {what} is not the mean of theirs, {_CAUSES}"
        return ""

    def _moved_by_a_pass(self, expectation: Expectation) -> list[Key]:
        stepped = expectation.stepped.trace
        buffers = [
            key
            for key, value in stepped.items()
            if key.role == "buffer" and value is not None
            if (value.any() if is_float(value) else not identical(value, self._start[key]))
        ]
        return [*buffers, *sorted(expectation.assigned)]

    def _mean(self, side: Twin, batch: Batch) -> dict[Key, np.ndarray]:
        mean: dict[Key, np.ndarray] = {}
        for part in micro_batches(batch, self._count):
            trace: Trace = side.observe(part).trace
            for key, value in trace.items():
                if key.role in ("loss", "weight") and value is not None:
                    mean[key] = mean.get(key, 0) + widened(value) / self._count
        return mean

    @functools.cached_property
    def _side(self) -> tuple[Twin, float]:
        """In float64 a difference shows that the job's dtype would hide, and a rerun then find."""
        experiment = self._experiment
        try:
            if twin := experiment.twin():
                twin.load(self._start)
                twin.observe(in_float64(experiment.inputs.draw(np.random.default_rng(0))))
                return twin, min(1.0, eps_of("float32") / experiment.eps)
        except Exception:  # the calibration has met the same error, and notes it
            pass
        return experiment.reference, K
