"""The float64 twin's part in the floors, and how far it can be trusted."""

from collections.abc import Mapping

import numpy as np

from parity.calibrate.noise import Calibration
from parity.calibrate.nudges import Nudged, nudged
from parity.core.arrays import eps_of, is_float, widened
from parity.core.errors import UsageError, in_a_sentence
from parity.core.keys import Key
from parity.core.sides import Batch, CanStopEarly, Experiment, State, Trace, Twin
from parity.core.spill import stored
from parity.judge import constants
from parity.judge.floors import Floor, distance


class TwinRuns:
    """Builds the twin when it is first needed, and gives it up once it has failed."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._twin: Twin | None = None
        self._tried = self._exact = False
        self.notes: list[str] = []

    def calibrate(self, nudges: Calibration, state: State, batch: Batch, observed: Trace) -> None:
        """Add the twin's run from `state` to the nudged ones."""
        if (trace := self._trace(nudges, state, in_float64(batch), observed)) is None:
            return
        # One that is only partly float64 shows real rounding, but not what is truly zero.
        (nudges.add_twin if self._exact else nudges.add)(trace)
        for key in observed.keys() - trace.keys():
            if key.role == "output":  # a twin that skips inference shows the same rounding here
                training = Key.of_output(key.part, training=True)
                nudges.add_pair(key, observed.get(training), trace.get(training))

    def drop(self) -> None:
        """After the last step."""
        self._twin = None

    def _trace(
        self, nudges: Calibration, state: State, batch: Batch, observed: Trace
    ) -> Trace | None:
        first, self._tried, floors = not self._tried, True, nudges.floors()
        try:
            if not (twin := self._experiment.twin() if first else self._twin):
                return None
            twin.load(state)
            exact = twin.observe(batch).trace
            trace = {key: with_masks_of(observed.get(key), v) for key, v in exact.items()}
            if not (objection := self._objection(observed, trace, floors, nudges.orders)):
                if first:
                    self._judge_precision(twin, state, batch, exact, floors)
                twin.unload()
                self._twin = twin
                return trace
        except UsageError:
            raise
        except Exception as error:
            objection = f"in float64 the reference raises {in_a_sentence(error)}"
        self._twin = None
        self.notes.append(f"The float64 twin was not used, so nudges set the floors: {objection}.")
        return None

    def _objection(
        self,
        reference: Trace,
        twin: Trace,
        floors: Mapping[Key, Floor],
        orders: Mapping[Key, float],
    ) -> str:
        for key, floor in floors.items():
            ours, theirs = reference[key], twin.get(key)
            if ours is None or theirs is None or (key.check != "forward" and key.role != "named"):
                continue
            if ours.shape != theirs.shape:
                return f"its {key.name} has another shape"
            size, far = distance(ours).two, constants.TWIN_FLOORS * floor.two
            if self._experiment.random:
                limit = max(constants.K * floor.two, min(far, constants.OTHER_DRAWS * size))
                cause = "as with other random numbers"
            else:
                # A long sum may lose each of its small terms to a large one.
                limit = max(far * max(1, orders[key]), self._experiment.eps**0.5 * size)
                cause = "so it may compute something else"
            if distance(ours, theirs).two > limit:
                return f"its {key.name} is further off than any rounding that was measured, {cause}"
        return ""

    def _judge_precision(
        self, twin: Twin, state: State, batch: Batch, base: Trace, floors: Mapping[Key, Floor]
    ) -> None:
        weights, inputs = [k for k in state if k.role == "weight"], self._experiment.inputs.nudged
        outputs = {
            key: value
            for key, value in base.items()
            if (key.is_models_output or key.role == "named") and key in floors and value is not None
        }
        narrow = [
            f"{key.name} is {value.dtype}"
            for key, value in outputs.items()
            if not is_float(value) or eps_of(value.dtype) > eps_of("float64")
        ]

        def slopes(size: float) -> dict[Key, np.ndarray]:
            twin.load(Nudged(state, weights, size, 0, in_float64=True))
            moved = nudged(batch, inputs, size, 1)
            trace = (
                twin.forward(moved) if isinstance(twin, CanStopEarly) else twin.probe(moved).trace
            )
            with np.errstate(invalid="ignore"):
                return {k: (widened(np.asarray(trace[k])) - v) / size for k, v in outputs.items()}

        if not narrow:
            near, far = map(slopes, constants.TWIN_NUDGES)
            for key in outputs:
                noise = constants.TWIN_SLOPE_NOISE * floors[key].two / self._experiment.eps
                allowed = constants.IN_PROPORTION * distance(far[key]).two + noise
                if distance(near[key], far[key]).two > allowed:
                    narrow.append(f"part of {key.name} is computed in a narrower type")
        self._exact = not narrow
        if narrow:
            self.notes.append(
                f"The twin is not float64 throughout ({narrow[0]}), so it is not taken for the "
                "truth: it counts as one more nudged run."
            )
        elif outputs and not (weights or inputs):
            self.notes.append(
                "The inputs hold only whole numbers and are not nudged, so only the dtypes of its "
                "outputs show that the twin is float64."
            )


def with_masks_of(ours: np.ndarray | None, twin: np.ndarray | None) -> np.ndarray | None:
    """A mask of `finfo.min` is another number in float64, and that is no rounding."""
    if ours is None or twin is None or ours.shape != twin.shape or ours.dtype.kind == "c":
        return twin
    if not is_float(twin) or distance(twin).largest <= float(np.finfo(np.float32).max):
        return twin
    return np.where(np.abs(twin) > np.finfo(np.float32).max, widened(ours), twin)


def in_float64(batch: Batch) -> Batch:
    return stored((n, widened(each) if is_float(each) else each) for n, each in batch.items())
