"""What one step should give, and its floors, from the recorded runs of the reference."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from parity.calibrate.float64 import floors_of_same_maths
from parity.calibrate.noise import Calibration
from parity.calibrate.twin import with_masks_of
from parity.calibrate.updates import calibration_of_step, change
from parity.core.arrays import eps_of, is_float
from parity.core.keys import LOSS, Key
from parity.core.sides import Trace
from parity.core.spill import OnDemand, without
from parity.judge.constants import DRAWS_BESIDE_TWIN, NARROW_EPS, SUM_IN_TURN, K
from parity.judge.floors import Floor, distance
from parity.judge.step import Expected
from parity.subjects.script.lines import Kind, Place, Step, Tensor
from parity.subjects.script.matching.names import is_under
from parity.subjects.script.matching.wholes import Whole, Wholes
from parity.subjects.script.recording import Rank

Makers = dict[Key, Callable[[], np.ndarray | None]]


Question = Literal["maths", "precision", "both"]
"""Runs in float64 are asked the first, and then the runs as written the second. Where a side can't
be widened, those have to answer both."""


@dataclass(frozen=True)
class References:
    """The reference's runs from the candidate's weights."""

    base: Rank
    question: Question
    twin: Rank | None = None
    """The same run in float64."""
    draws: Sequence[Rank] = ()
    """The same run, nudged and rounded at random."""
    steered: Rank | None = None
    """The same run, but on the candidate's side of every tie. It takes the base's place."""
    steered_outputs: frozenset[tuple[int, Place]] = frozenset()
    """Those that it was given, by step. What follows such an output says nothing of it."""
    room: float = 1.0
    """How many times the floors are widened, for another formula in the same types."""
    stated_eps: float = 0.0
    """Of `--dtype`, if that is narrower than the reference."""


def dtype_of_run(run: Rank) -> str:
    """The narrowest type in which it computes."""
    lines = [*run.tensors("output", 1), *run.tensors("gradient", 1)]
    names = {each.dtype for each in lines if "float" in each.dtype} | {run.steps[1].autocast}
    return max(filter(None, names), key=eps_of, default="float32")


def loss_of(run: Rank, step: int) -> np.ndarray | None:
    lines = run.tensors("loss", step)
    total = sum(float(run.read(each).item()) * each.factor for each in lines)
    return np.asarray(total, lines[0].dtype) if lines else None


def floors_without_draws(
    trace: Trace, question: Question, eps: float, facts: Step
) -> dict[Key, Floor]:
    """For passes that no run nudges. Outside float64, half of their digits must agree."""
    if question == "maths":
        return floors_of_same_maths(trace)
    floors = {}
    for key, value in trace.items():
        if value is not None and is_float(value):
            coarsest = max(eps, eps_of(value.dtype), eps_of(facts.autocast or "float64"))
            floors[key] = distance(value) * (coarsest**0.5 / K)
    return floors


class ReferenceStep:
    def __init__(self, wholes: Wholes, runs: References, step: int, eps: float) -> None:
        self._wholes, self._runs, self._step, self._eps = wholes, runs, step, eps
        base = runs.base
        skipped = base.steps[step].skipped
        self._draws = [each for each in runs.draws if each.steps[step].skipped == skipped]
        self.outputs = dict(self._outputs())
        """In the order of the run."""
        self.weights = self._in_backward_order()

    def of_pass(self, kind: Kind) -> Expected:
        """With the gradients as the optimizer gets them, or as they were before clipping."""

        def trace_of(run: Rank) -> Trace:
            lines = {key: run.like(line) for key, line in self.outputs.items()}
            found: Makers = {key: partial(run.read, own) for key, own in lines.items() if own}
            found[LOSS] = partial(loss_of, run, self._step)
            for whole in self.weights:
                found[whole.key.gradient] = partial(whole.read, run, kind, self._step)
            return OnDemand(found)

        runs, trace = self._runs, trace_of(self._runs.base)
        if runs.question == "maths":
            return self._expected(trace_of, floors_of_same_maths(trace))
        calibration, share = Calibration(trace, self._eps), 1.0
        if kind == "gradient" and self.clipped:
            # A clipped gradient has the rounding of the longest sum in its norm, too.
            norm = math.sqrt(max((each.size for each in self.weights), default=0)) * SUM_IN_TURN
            for key in (each for each in calibration.orders if each.role == "weight"):
                calibration.orders[key] = max(calibration.orders[key], norm)
        if runs.twin and not runs.base.steps[self._step].skipped:
            exact = trace_of(runs.twin)
            calibration.add_twin(OnDemand({k: partial(_masked, trace, exact, k) for k in exact}))
            if self._eps > NARROW_EPS and not runs.stated_eps:
                share = DRAWS_BESIDE_TWIN
        return self._expected(trace_of, self._floors(calibration, trace_of, share))

    def of_evaluation(self) -> Expected:
        base = self._runs.base
        trace = OnDemand({key: partial(base.read, line) for key, line in self.outputs.items()})
        facts = base.steps[self._step]
        return Expected(trace, floors_without_draws(trace, self._runs.question, self._eps, facts))

    def is_steered(self, line: Tensor) -> bool:
        return (line.step, line.place) in self._runs.steered_outputs

    @property
    def clipped(self) -> bool:
        """Whether clipping, or anything else after the backward pass, shrank the gradients."""
        return bool(self._runs.base.steps[self._step].shrunk)

    def of_step(
        self, wholes: Sequence[Whole], ranks: Sequence[Rank], besides: Container[Key]
    ) -> Expected:
        """How far each variable moved, and the optimizer's slots. `ranks` are the candidate's."""
        step = self._step

        def trace_of(run: Rank) -> Trace:
            found: Makers = {}
            for whole in wholes:
                if whole.start_line(run, step) and whole.line(run, "value", step + 1):
                    found[whole.key] = partial(_change, whole, run, step)
                for name in self._slots(whole):
                    found[whole.key.slot(name)] = partial(whole.read, run, "slot", step, name)
            return without(OnDemand(found), besides)

        trace, base = trace_of(self._runs.base), self._runs.base
        moving = [each for each in wholes if each.key in trace]
        before = OnDemand({each.key: partial(_start, each, base, step) for each in moving})
        if self._runs.question == "maths":
            return self._expected(trace_of, floors_of_same_maths(trace, before))
        shapes = {key: np.broadcast_to(0.0, line.shape) for key, line in self.outputs.items()}
        eps = min(self._eps, eps_of("float32"))  # the optimizer is given its gradients
        held = (
            t.dtype
            for run in ranks
            for t in run.tensors("slot", step) + run.tensors("gradient", step)
        )
        coarse = min(
            self._runs.stated_eps, max((eps_of(d) for d in held if "float" in d), default=0.0)
        )
        calibration = calibration_of_step(trace, before, max(eps, coarse), _layers(shapes))
        in_float32 = any(each.steps[step].float32_correction for each in (base, *ranks))
        in_float32 |= base.steps[step].uncompiled != ranks[0].steps[step].uncompiled  # one is Keras
        for whole in moving if coarse or in_float32 else ():
            if (moved := trace[whole.key]) is not None and is_float(moved):
                settings = base.steps[step].settings.get(whole.variables[0], {})
                calibration.raise_to(whole.key, distance(before[whole.key]) * coarse)
                if in_float32:
                    calibration.raise_to(whole.key, distance(moved) * _of_correction(settings, eps))
        return self._expected(trace_of, self._floors(calibration, trace_of))

    def moved(self, whole: Whole) -> bool:
        run, step = self._runs.base, self._step
        before, after = whole.start_line(run, step), whole.line(run, "value", step + 1)
        return bool(before and after) and not run.is_same(before, after)

    def _floors(
        self, calibration: Calibration, trace_of: Callable[[Rank], Trace], share: float = 1.0
    ) -> dict[Key, Floor]:
        for run in self._draws:
            calibration.add(trace_of(run), share)
        if self._runs.question == "both":
            return calibration.floors()
        return {key: floor * self._runs.room for key, floor in calibration.floors().items()}

    def _expected(self, trace_of: Callable[[Rank], Trace], floors: dict[Key, Floor]) -> Expected:
        return Expected(trace_of(self._runs.steered or self._runs.base), floors)

    def _slots(self, whole: Whole) -> list[str]:
        lines = self._runs.base.tensors("slot", self._step)
        return [each.part for each in lines if each.of == whole.variables[0]]

    def _outputs(self) -> Iterator[tuple[Key, Tensor]]:
        run, names = self._runs.base, self._wholes.names.layers
        facts = run.steps[self._step]
        passes, after = facts.batches, [f"after step {-self._step}"] * (self._step < 0)
        for line in run.tensors("output", self._step):
            if line.batch in passes and (name := names.get(line.of)) is not None:
                key = Key.of_layer(name, line.call, line.part) if name else Key.of_output(line.part)
                if facts.infers and line.of in facts.roots:
                    key = replace(key, role="output")
                number = [f"pass {passes.index(line.batch) + 1}"] * (len(passes) > 1)
                yield key.under("forward", ", ".join(number + after)), line

    def _in_backward_order(self) -> list[Whole]:
        first = {key.layer: at for at, key in reversed(list(enumerate(self.outputs)))}

        def place(whole: Whole) -> int:
            around = [layer for layer in first if is_under(whole.name, layer)]
            return first[max(around, key=len)] if around else -1

        weights = [each for each in self._wholes.values() if each.role == "weight"]
        return sorted(weights, key=place)[::-1]


def _start(whole: Whole, run: Rank, step: int) -> np.ndarray:
    return np.asarray(whole.start(run, step))


def _change(whole: Whole, run: Rank, step: int) -> np.ndarray:
    after = np.asarray(whole.read(run, "value", step + 1))
    return change({whole.key: _start(whole, run, step)}, whole.key, after)


def _masked(ours: Trace, twin: Trace, key: Key) -> np.ndarray | None:
    return with_masks_of(ours.get(key), twin[key]) if key.check == "forward" else twin[key]


def _of_correction(settings: Mapping[str, float], eps: float) -> float:
    """The floor that Adam's bias correction adds to an update, as a share of it.

    Torch computes 1 - beta**step in float64, but in float32 if the step is compiled or capturable.
    Keras always does so in float32.
    That is off by eps / 2 at most, which is much beside 1 - beta. The second one is under a root.
    """
    powers = {"betas[0]": 1.0, "betas[1]": 0.5, "beta_1": 1.0, "beta_2": 0.5}
    betas = ((settings.get(name, 0.0), power) for name, power in powers.items())
    return sum(power * eps / 2 / (1 - beta) for beta, power in betas if 0 < beta < 1) / K


def _layers(shapes: dict[Key, np.ndarray]) -> dict[Key, np.ndarray]:
    """Only their shapes matter, which tell how long the sums in a moving statistic are."""
    return {replace(key, role="layer"): each for key, each in shapes.items() if is_float(each)}
