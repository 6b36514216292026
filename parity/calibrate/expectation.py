"""What one step should give, and the floors: from the reference alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from parity.calibrate.noise import Calibration
from parity.calibrate.nudges import Nudged, nudged
from parity.calibrate.ties import Seen, Ties
from parity.calibrate.twin import TwinRuns
from parity.calibrate.updates import Replays, calibration_of_step, changes
from parity.core.arrays import eps_of, identical, is_float, is_whole
from parity.core.errors import in_a_sentence
from parity.core.keys import LOSS, Key
from parity.core.pieces import Value
from parity.core.sides import Batch, Experiment, GivenState, State, Trace
from parity.core.spill import stored
from parity.judge import constants
from parity.judge.floors import Floor
from parity.judge.step import Expected
from parity.processes.parent import progress

Draw = tuple[float, int]
"""The size of a nudge, and a seed."""


@dataclass(frozen=True)
class Expectation:
    batch: Batch
    observed: Expected
    """Of a forward and backward pass."""
    stepped: Expected
    """The reported `loss`, `update` and `state`."""
    skipped: bool
    """Loss scaling skips this step, so its gradients mean nothing."""
    assigned: frozenset[Key]
    """The weights whose update is not the optimizer's work alone."""


class Calibrator:
    def __init__(self, experiment: Experiment, seed: int) -> None:
        self._experiment = experiment
        self._reference = experiment.reference
        self._eps = experiment.eps
        self._rng = np.random.default_rng(seed)
        self._ties = Ties(experiment, self._rng)
        self._cannot_round = ""
        self.twin = TwinRuns(experiment)

    def notes(self) -> list[str]:
        unrounded = (
            "Results inside the reference could not be rounded at random, so the floors may miss "
            f"such rounding: {self._cannot_round}."
        )
        return [*self.twin.notes, *self._ties.notes()] + [unrounded] * bool(self._cannot_round)

    def expect(self, state: State) -> Expectation:
        """Draw a batch, and run the reference on it from `state`."""
        experiment, reference = self._experiment, self._reference

        def observe(batch: Batch, size: float, seed: int) -> Seen:
            run = reference.probe if size else reference.observe
            return run(self._load(state, batch, size, seed)[1])

        batch, seen = self._ties.untied(observe, experiment.inputs.draw(self._rng))
        observed, assigned = seen.trace, seen.assigned
        del seen
        skipped = self._overflows(observed)
        reference.load(state)
        stepped = {**reference.step(batch), **stored(changes(state, reference.state()))}
        inputs = () if experiment.has_samples else batch.values()
        of_pass = Calibration(observed, self._eps, inputs=inputs)
        of_step = calibration_of_step(stepped, state, self._eps, observed)

        # The floors of w − rate · g follow from the gradients' alone.
        linear = not (reference.adaptive or any(key.role == "slot" for key in stepped))
        steps = not (linear and experiment.steps_on_gradients) or bool(assigned)
        for draw in self._draws(observed) if experiment.calibrated else []:
            run = partial(self._add_run, skipped, of_pass, of_step if steps else None)
            self._perturbed(state, batch, *draw, run)
        reference.unload()
        progress()
        self.twin.calibrate(of_pass, state, batch, observed)
        progress()
        floors = of_pass.floors()
        if skipped:
            observed = {key: value for key, value in observed.items() if key.check != "gradient"}
        else:
            Replays(reference, state, floors).carry_over(observed, stepped, of_step)
        for key in stepped:
            if key.role == "loss":
                of_step.raise_to(key, floors.get(LOSS, Floor()))
        after = Expected(stepped, of_step.floors())
        return Expectation(batch, Expected(observed, floors), after, skipped, assigned)

    def replayed(
        self, state: State, expectation: Expectation, found: Mapping[Key, Value]
    ) -> Expected:
        """The step by the reference's optimizer on the candidate's gradients, which have passed."""
        plain = expectation.stepped
        weights = [k for k in state if k.role == "weight" and k not in expectation.assigned]
        replays = Replays(self._reference, state, expectation.observed.floors)
        updates, floors = replays.on_candidates_gradients(found, weights, self._eps)
        zeros = {key: floor for key, floor in plain.floors.items() if floor.zero}
        return Expected({**plain.trace, **updates}, plain.floors | floors | zeros)

    def predicts_with(self, state: State, expectation: Expectation, weight: Key) -> bool:
        """Whether the output in inference depends on this weight. An auxiliary head's does not."""
        poison = np.full_like(state[weight], np.nan if is_float(state[weight]) else 1)
        self._reference.load(state | {weight: poison})
        trace, clean = self._reference.observe(expectation.batch).trace, expectation.observed.trace
        self._reference.unload()
        outputs = [key for key in trace if key.role == "output"]
        return not all(identical(np.asarray(trace[key]), np.asarray(clean[key])) for key in outputs)

    def _add_run(
        self,
        skipped: bool,
        of_pass: Calibration,
        of_step: Calibration | None,
        start: GivenState,
        batch: Batch,
    ) -> None:
        reference = self._reference
        seen = reference.observe(batch)
        of_pass.add(seen.trace)
        if not of_step or self._overflows(seen.trace) != skipped:
            return
        if self._experiment.steps_on_gradients and not seen.assigned:
            reference.apply(seen.trace)
        else:
            of_step.add(reference.step(batch))
        del seen
        for key, value in changes(start, reference.state()):
            of_step.add({key: value})

    def _perturbed(
        self,
        state: State,
        batch: Batch,
        size: float,
        seed: int,
        run: Callable[[GivenState, Batch], None],
    ) -> None:
        """With its weights and inputs nudged, and the results inside it rounded at random."""
        reference = self._reference
        if not self._cannot_round:
            reference.round_randomly(2 * (seed >> 2) + (size > 0) + 1)
            try:
                return run(*self._load(state, batch, size, seed))
            except Exception as error:
                self._cannot_round = in_a_sentence(error)
            finally:
                reference.round_randomly(0)
        return run(*self._load(state, batch, size, seed))

    def _load(self, state: State, batch: Batch, size: float, seed: int) -> tuple[GivenState, Batch]:
        moved: GivenState = state
        if size:
            graded = abs(size) > self._eps  # a probe for ties

            def fractional(role: str) -> set[Key]:
                return {k for k, v in state.items() if k.role == role and not is_whole(v)}

            # An optimizer rounds too, as Ftrl does in a difference of square roots of its slots.
            slots = {key for key in fractional("slot") if key.weight}
            weights, buffers = {key for key in state if key.role == "weight"}, fractional("buffer")
            moved = Nudged(state, slots, np.sign(size) * eps_of("float32"), seed + 3)
            moved = Nudged(moved, weights, size, seed, graded)
            moved = Nudged(moved, buffers, size, seed + 1, graded)
            batch = nudged(batch, self._experiment.inputs.nudged, size, seed + 2, graded)
        self._reference.load(moved)
        progress()
        return moved, batch

    def _draws(self, observed: Trace) -> list[Draw]:
        c = constants
        usual, more, few = c.FUNCTION_DRAWS, c.FUNCTION_DRAWS_IF_FEW, c.FUNCTION_FEW_ENTRIES
        if self._experiment.has_samples:
            usual, more, few = c.DRAWS, c.DRAWS_IF_FEW, c.FEW_ENTRIES
        small = any(
            k.role != "loss" and v is not None and v.size < few for k, v in observed.items()
        )
        seeds = self._rng.integers(2**31, size=more if small else usual)
        # In 16 bits ties stay in, and one of two opposite nudges crosses each near one.
        signs = (1, -1) if self._eps > c.NARROW_EPS else (1,)
        return [(sign * self._eps, int(seed)) for seed in seeds for sign in signs]

    def _overflows(self, trace: Trace) -> bool:
        gradients = [v for key, v in trace.items() if key.role == "weight" and v is not None]
        return self._reference.scales_loss and not all(np.isfinite(v).all() for v in gradients)
