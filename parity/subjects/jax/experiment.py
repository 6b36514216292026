"""Makes a `JaxModel` ready for one job."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import jax
import numpy as np

from parity.calibrate.expectation import Expectation
from parity.calibrate.starting import revealing, sgd_rate
from parity.calibrate.twin import in_float64
from parity.core import keys
from parity.core.arrays import eps_of
from parity.core.errors import CaseError, Skip, in_reference
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Value
from parity.core.records import Check
from parity.core.results import Result
from parity.core.sides import Experiment, GivenInputs, State, Trace
from parity.judge.constants import TARGET_SCALES
from parity.judge.verdict import Verdict
from parity.loop.memory import refuse_if_too_large
from parity.subjects.jax import JaxModel
from parity.subjects.jax.candidate import JaxCandidate
from parity.subjects.jax.checkpoints import CheckpointHooks, smaller
from parity.subjects.jax.clipping import in_proportion
from parity.subjects.jax.inputs import Arguments
from parity.subjects.jax.layout import Layout
from parity.subjects.jax.model import Model
from parity.subjects.jax.optimizers import Optimizer, PlainSgd, transformation
from parity.subjects.jax.passes import LOSS, Passes, Survey
from parity.subjects.jax.reference import JaxReference, running_on
from parity.subjects.jax.steps import OwnStep, ShardedStep


class JaxExperiment(Experiment):
    checks: tuple[Check, ...] = ("loss", "gradient", "update")
    inputs: GivenInputs
    reference: JaxReference
    _said_unproven = _exact = False

    def __init__(self, job: Job, subject: JaxModel) -> None:
        _refuse_if_unfit(subject)
        self._job, self._subject, self.notes = job, subject, []
        if job.data or job.layout:
            self.notes.append("--data and --layout are not used: a JaxModel brings its own.")
        rule = transformation(job.optimizer if subject.optimizer is None else subject.optimizer)
        arguments = Arguments(subject)
        self.inputs, self._layout = arguments.inputs, Layout(job, subject, arguments.inputs.batch)
        with running_on(self._layout.one_device):
            self._model = model = Model(subject, arguments)
            weights = {key: model.start[key] for key in model.weights.values()}
            refuse_if_too_large(job, sum(each.nbytes for each in weights.values()))
            self._survey, self._optimizer = Survey.of(model), Optimizer(model, rule)
        self._passes = self._in_the_jobs_dtype(weights)
        self._look_at_randomness()
        self._micro_batches = self._count_micro_batches()
        if self._shows_layers():
            self.checks = ("forward", *self.checks)
        self._hooks = None
        if subject.save and subject.load:
            self._hooks = CheckpointHooks(subject.save, subject.load, model, self._optimizer)
            self.resumes = True

        weights = revealing(weights, np.random.default_rng(job.seed_for("jitter")))
        self.reference = self._reference(self._passes)
        self.reference.load(model.start | weights)
        self._start = self.reference.state()
        self._shardings = self._layout.of_variables(model, self._start)
        if isinstance(rule, PlainSgd):
            trace = self.reference.observe(self.inputs.batch).trace
            rule.rate = sgd_rate(weights, {**trace, keys.LOSS: trace[LOSS]}, job.steps)

    def twin(self) -> JaxReference:
        return self._twin

    def exactly(self) -> "JaxExperiment":
        exact = copy.copy(self)
        exact._exact = True
        vars(exact).pop("_twin", None)
        return exact

    def candidate(
        self, mesh: Mesh, float64: State | None = None
    ) -> AbstractContextManager[JaxCandidate]:
        passes, start, batch, layout = self._passes, self._start, self.inputs.batch, self._layout
        shardings = self._shardings
        if mesh != self._job.mesh:
            layout = Layout(replace(self._job, mesh=mesh), self._subject, batch)
            shardings = layout.of_variables(self._model, start)
        if float64 is not None:
            self._twin.load(start | float64)
            passes, start, batch = Passes(self._model), self._twin.state(), in_float64(batch)
        step: OwnStep | ShardedStep
        if self._subject.step:
            step = OwnStep(self._subject.step, self._model, self._optimizer, layout.mesh)
        else:
            parts = self._micro_batches, layout.blocks.get(0, 1)
            step = ShardedStep(passes, self._optimizer, shardings, *parts)
        how = self._job.mode == "eager", float64 is not None, self._exact
        outputs = passes.outputs if "forward" in self.checks else None
        return contextlib.nullcontext(
            JaxCandidate(step, layout, shardings, start, batch, *how, outputs, self._hooks)
        )

    def resume_mesh(self) -> Mesh:
        return smaller(self._job.mesh)

    def check_pass(
        self,
        verdict: Verdict,
        expectation: Expectation,
        candidate: JaxCandidate,
        found: Mapping[Key, Value],
    ) -> None:
        why = candidate.unproven
        if why and self._job.case.options.split and not self._said_unproven:
            self._said_unproven = True
            problem = f"nothing shows that the devices share the batch in step=, since {why}"
            verdict.fact(Key("placement", "batch", "batch", "named"), 0, problem, "inconclusive")

    def clipped(self, gradients: Trace) -> bool | None:
        given = self.reference, self._start, gradients
        if not self.reference.adaptive or in_proportion(*given, TARGET_SCALES[-1] ** 2):
            return None
        return not in_proportion(*given, 1.0)

    def annotated(self, result: Result) -> Result:
        result.accumulate = self._micro_batches
        if result.status == "pass" and result.checks["gradient"] != "pass":  # all are ignored
            result.status, result.message = "inconclusive", "No gradient was compared."
        return result

    @cached_property
    def _twin(self) -> JaxReference:
        return self._reference(Passes(self._model), float64=True)

    def _reference(self, passes: Passes, float64: bool = False) -> JaxReference:
        mesh = self._layout.one_device
        how = float64, self._exact, "forward" in self.checks
        return JaxReference(passes, self._optimizer, self._survey.order, mesh, *how)

    def _shows_layers(self) -> bool:
        """Only where the candidate's pass is the loss itself, on the whole batch."""
        if self._subject.step or self._micro_batches > 1 or "flax" not in sys.modules:
            return False
        with running_on(self._layout.one_device), in_reference():
            return bool(jax.eval_shape(self._passes.outputs, self._model.start, self.inputs.batch))

    def _in_the_jobs_dtype(self, weights: State) -> Passes:
        """Sets `eps`, which a model that has 16 bits of its own accord raises."""
        asked, own = self._job.dtype.removeprefix("mixed_"), self._survey.narrow
        widest = min((each.dtype for each in weights.values()), key=eps_of)
        own = own or (widest.name if widest.itemsize == 2 else "")
        self.eps = max(eps_of(asked), eps_of(own or asked))
        if self.eps > eps_of(asked):
            self.notes.append(f"The loss computes in {own}, so this is judged as a {own} run.")
        if asked in ("float32", own):
            return Passes(self._model)
        if self._subject.step:
            raise Skip(f"step= decides its own dtypes: cast to {asked} in it and in the loss")
        return Passes(self._model, asked)

    def _look_at_randomness(self) -> None:
        self.random = self._survey.random
        if not self.random:
            return
        if self._subject.step:
            self.notes.append(
                "The loss draws random numbers. A step that draws for each shard gets other ones "
                "and fails, even if it is right: turn dropout off to check it."
            )
        elif not jax.config.jax_threefry_partitionable:
            self.notes.append("Without jax_threefry_partitionable, sharding may change the draws.")

    def _count_micro_batches(self) -> int:
        count, samples = self._job.accumulate, self._model.arguments.samples
        if count == 1:
            return 1
        if self._subject.step:
            self.notes.append(
                f"accumulate={count} is not applied: step= is the whole step, so micro-batches "
                "belong inside it."
            )
            return 1
        blocks = self._layout.blocks.get(0, 1)
        if not samples or samples % (blocks * count):
            where = f" in each of {blocks} blocks" * (blocks > 1)
            raise CaseError(f"{samples} samples don't make {count} equal micro-batches{where}")
        if self.random:
            raise CaseError(
                "the loss draws random numbers, and micro-batches would draw other ones than the "
                "whole batch does: turn dropout off to check accumulation"
            )
        if self._survey.moves_statistics:
            self.notes.append(
                "The loss moves statistics, and those of micro-batches are not the whole batch's."
            )
        return count


def _refuse_if_unfit(subject: JaxModel) -> None:
    if not callable(subject.loss):
        raise CaseError(f"loss= takes a function, not {type(subject.loss).__name__}")
    if (subject.save is None) != (subject.load is None):
        raise CaseError("save= and load= go together: give both, or neither")
    if subject.step is None:
        return
    try:
        inspect.signature(subject.step).bind(*[None] * 4)
    except TypeError as error:
        raise CaseError(
            f"step= takes a function of (params, opt_state, inputs, mesh): {error}"
        ) from None
    if subject.optimizer is None or isinstance(subject.optimizer, str):
        raise CaseError(
            "with step=, pass the transformation that the step applies as optimizer=, such as "
            "optax.sgd(0.1): the reference has to take the same step"
        )
