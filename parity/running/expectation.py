"""What one training step should give, and the floors: from the reference alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from parity.judge.floors import Calibration, Floor, K, distance, nudged
from parity.running.sides import Batch, Experiment, Observation, State
from parity.running.ties import untie
from parity.running.twin import TwinRuns
from parity.spill import stored
from parity.trace import Key, Trace, eps_of, first_copy, is_float, is_whole


@dataclass(frozen=True)
class Expected:
    trace: Trace
    floors: dict[Key, Floor]


@dataclass(frozen=True)
class Expectation:
    batch: Batch
    observed: Expected
    """`forward`, `loss` and `gradient`."""
    stepped: Expected
    """The reported `loss`, `update` and `state`."""
    skipped: bool
    """Loss scaling skips this step, so its gradients mean nothing."""
    assigned: frozenset[str]
    """The weights whose update is not the optimizer's work alone."""


def changes(before: State, after: State) -> Iterator[tuple[Key, np.ndarray]]:
    """Weights and moving statistics are judged by how far they moved, which a step decides."""
    for check, old, new in (
        ("update", before.weights, after.weights),
        ("state", before.buffers, after.buffers),
        ("state", {}, after.slots),
    ):
        for name, value in new.items():
            if name in old and is_float(value) and old[name].shape == value.shape:
                wide = np.float32 if value.itemsize < 4 else value.dtype
                with np.errstate(invalid="ignore"):
                    value = np.asarray(np.subtract(value, old[name], dtype=wide))
            yield Key(check, name), value  # type: ignore[arg-type]


def gradients_in(trace: Trace, state: State) -> dict[str, np.ndarray | None]:
    return {name: first_copy(trace.get(Key("gradient", name))) for name in state.weights}


class Calibrator:
    def __init__(self, experiment: Experiment, seed: int) -> None:
        self._experiment = experiment
        self._reference = experiment.reference
        self._eps = experiment.eps
        self._rng = np.random.default_rng(seed)
        self.twin = TwinRuns(experiment)
        self.moved = self.still_tied = 0

    def expect(self, state: State) -> Expectation:
        """Draw a batch, and run the reference on it from `state`."""
        inputs, reference = self._experiment.inputs, self._reference

        def observe(batch: Batch, size: float, seed: int) -> Observation:
            run = reference.probe if size else reference.observe
            return run(self._load(state, batch, size, seed)[1])

        untied = untie(observe, inputs.draw(self._rng), inputs, self._eps, self._rng)
        self.moved += untied.moved
        self.still_tied += untied.left
        batch, observed = untied.batch, untied.observation.trace
        assigned = untied.observation.assigned
        del untied
        skipped = self._overflows(observed)
        reference.load(state)
        stepped = reference.step(batch) | stored(changes(state, reference.state()))
        of_pass, of_step = Calibration(observed, self._eps), self._of_step(stepped, state, observed)

        for size, seed in self._draws(observed):
            start, moved_batch = self._load(state, batch, size, seed)
            trace = reference.observe(moved_batch).trace
            of_pass.add(trace)
            if self._overflows(trace) == skipped:
                del trace
                of_step.add(reference.step(moved_batch))
                for key, value in changes(start, reference.state()):
                    of_step.add({key: value})
        reference.unload()
        self.twin.calibrate(of_pass, state, batch, observed)
        floors = of_pass.floors()
        if skipped:
            observed = {key: value for key, value in observed.items() if key.check != "gradient"}
        else:
            self._carry_over(state, observed, floors, stepped, of_step)
        if loss := floors.get(Key("loss", "loss")):
            for key in stepped:
                if key.check == "loss":
                    of_step.raise_to(key, loss)
        after = Expected(stepped, of_step.floors())
        return Expectation(batch, Expected(observed, floors), after, skipped, assigned)

    def replayed(
        self, state: State, expectation: Expectation, gradients: Trace, stepped: Trace
    ) -> Expected:
        """The reference's optimizer on the candidate's gradients, which have passed.

        In 16 bits an adaptive optimizer turns the rounding of small gradients into whole steps.
        The candidate's training step may round them differently again, so each entry of its update
        may lie anywhere that moving the gradient by its floor takes the reference's.
        """
        plain, floors = expectation.stepped, expectation.observed.floors
        centre = gradients_in(gradients, state)

        def moved(sign: int) -> Trace:
            shifted = dict(centre)
            for name, each in centre.items():
                if each is not None and (floor := floors.get(Key("gradient", name))):
                    shift = sign * floor.largest * ((each != 0) | floor.zero)
                    shifted[name] = np.asarray(each + shift, each.dtype)
            return self._replay(state, shifted)

        replays = [moved(sign) for sign in (0, -1, 1)]
        trace = {
            key: value
            for key, value in replays[0].items()
            if key.check == "update" and key.name not in expectation.assigned
        }
        calibration = self._of_step(trace, state)
        for key in trace:
            reach = np.stack([np.asarray(each[key]) for each in replays])
            low, high = reach.min(axis=0), reach.max(axis=0)
            if (found := first_copy(stepped.get(key))) is not None and found.shape == low.shape:
                trace[key] = np.asarray(np.fmin(np.fmax(found, low), high), low.dtype)
            # So that the sensitivity owns up to that freedom.
            if (widths := (high - low)[high > low]).size:
                slack = float(np.median(widths)) / 2 / K
                calibration.raise_to(key, Floor(slack * widths.size**0.5, slack))
        zeros = {key: floor for key, floor in plain.floors.items() if floor.zero}
        return Expected(plain.trace | trace, plain.floors | calibration.floors() | zeros)

    def predicts_with(self, state: State, expectation: Expectation, weight: str) -> bool:
        """Whether the output in inference depends on this weight. An auxiliary head's does not."""
        group = "weights" if weight in state.weights else "buffers"
        values = getattr(state, group)
        poison = np.full_like(values[weight], np.nan if is_float(values[weight]) else 1)
        self._reference.load(replace(state, **{group: values | {weight: poison}}))
        trace = self._reference.observe(expectation.batch).trace
        self._reference.unload()
        return any(
            not np.array_equal(value, expectation.observed.trace[key])  # type: ignore[arg-type]
            for key, value in trace.items()
            if (key.check, key.layer) == ("forward", "output")
        )

    def _load(self, state: State, batch: Batch, size: float, seed: int) -> tuple[State, Batch]:
        if size:
            graded = abs(size) > self._eps  # a probe for ties
            floats = [name for name, each in state.buffers.items() if not is_whole(each)]
            # An optimizer rounds too, as Ftrl does in a difference of square roots of its slots.
            slots = [
                name for name, each in state.slots.items() if ":" in name and not is_whole(each)
            ]
            state = State(
                slots=nudged(state.slots, slots, np.sign(size) * eps_of("float32"), seed + 3),
                weights=nudged(state.weights, state.weights, size, seed, graded),
                buffers=nudged(state.buffers, floats, size, seed + 1, graded),
            )
            batch = nudged(batch, self._experiment.inputs.nudged, size, seed + 2, graded)
        self._reference.load(state)
        return state, batch

    def _draws(self, observed: Trace) -> list[tuple[float, int]]:
        """Three draws, which is enough where a norm averages over many entries."""
        sizes = [np.size(v) for key, v in observed.items() if key.check != "loss" and v is not None]
        count = 9 if min(sizes, default=8) < 8 else 3
        seeds = [int(seed) for seed in self._rng.integers(2**31, size=count)]
        # In 16 bits ties stay in, and one of two opposite nudges crosses each near one.
        signs = (1, -1) if self._eps > 1e-4 else (1,)
        return [(sign * self._eps, seed) for seed in seeds for sign in signs]

    def _overflows(self, trace: Trace) -> bool:
        return self._reference.scales_loss and not all(
            np.isfinite(value).all()
            for key, value in trace.items()
            if key.check == "gradient" and value is not None and not key.name.startswith("input:")
        )

    def _of_step(self, trace: Trace, before: State, observed: Trace | None = None) -> Calibration:
        calibration = Calibration(trace, self._eps, observed)
        # A change is no finer than the stored value that it is read from.
        for check, group in (("update", before.weights), ("state", before.buffers)):
            for name, value in group.items():
                if is_float(value):
                    calibration.raise_to(Key(check, name), distance(value) * eps_of(value.dtype))  # type: ignore[arg-type]
        return calibration

    def _replay(self, state: State, gradients: Mapping[str, np.ndarray | None]) -> Trace:
        self._reference.load(state)
        self._reference.apply(gradients)
        after = replace(self._reference.state(), buffers={})
        self._reference.unload()
        return stored(changes(state, after))

    def _carry_over(
        self,
        state: State,
        observed: Trace,
        floors: Mapping[Key, Floor],
        stepped: Trace,
        calibration: Calibration,
    ) -> None:
        """Carry each gradient's floor through the optimizer, to its update and its slots.

        Adam magnifies the rounding of the few entries that are nearly zero, and three draws may
        all happen to be small in just those entries. So all entries are moved by the floor.
        """
        gradients = gradients_in(observed, state)
        for key, value in stepped.items():
            weight = key.name if key.check == "update" else key.name.rpartition(":")[0]
            gradient, floor = gradients.get(weight), floors.get(Key("gradient", weight))
            if gradient is None or floor is None or not isinstance(value, np.ndarray):
                continue
            if floor.zero:
                calibration.raise_to(key, Floor(zero=True))
            if not self._reference.adaptive and (size := distance(gradient).two):
                calibration.raise_to(key, floor * (distance(value).two / size))
        if not self._reference.adaptive:
            return
        exact = self._replay(state, gradients)
        gradients |= stored(
            (name, _toward_zero(each, floors[Key("gradient", name)]))
            for name, each in gradients.items()
            if each is not None and each.size
        )
        for key, value in self._replay(state, gradients).items():
            if not isinstance(value, np.ndarray) or not is_float(value):
                continue
            moved = distance(value, first_copy(exact[key]))
            # A slot's worst entry follows the gradient's worst, not its typical one.
            floor = floors.get(Key("gradient", weight := key.name.rpartition(":")[0]))
            if floor and floor.two and (gradient := gradients.get(weight)) is not None:
                largest = moved.largest * floor.largest / _typical(floor, gradient.size)
                moved = Floor(moved.two, largest)
            calibration.raise_to(key, moved)


def _typical(floor: Floor, size: int) -> float:
    """How far rounding may well move any one entry."""
    return min(floor.largest, 2 * floor.two / size**0.5)


def _toward_zero(gradient: np.ndarray, floor: Floor) -> np.ndarray:
    shift = _typical(floor, gradient.size)
    signs = np.where(gradient < 0, -1, 1) if floor.zero else np.sign(gradient)
    return np.asarray(gradient - shift * signs, gradient.dtype)
