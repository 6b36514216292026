"""Steps a reference and a candidate side by side, and judges every step."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from parity.calibrate.expectation import Calibrator, Expectation
from parity.calibrate.updates import change
from parity.core.arrays import eps_of, is_float
from parity.core.errors import in_a_sentence
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.mesh import BATCH_AXES
from parity.core.pieces import Value, join, stored_joins
from parity.core.results import Result
from parity.core.sides import (
    Batch,
    Candidate,
    Experiment,
    Observation,
    ResumingCandidate,
    State,
    Trace,
)
from parity.core.spill import collect, worth_freeing
from parity.judge import waivers
from parity.judge.constants import NARROW_EPS
from parity.judge.floors import Floor, distance
from parity.judge.step import Step, judge_step
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.loop import checkpoint
from parity.loop.coverage import Coverage
from parity.loop.float64 import Reruns
from parity.loop.lookalikes import lookalikes
from parity.loop.narrowing import next_command
from parity.loop.proof import Proof
from parity.loop.second_look import SecondLook
from parity.processes.parent import progress
from parity.processes.scratch import scratch_folder
from parity.processes.worker import CrashError


@runtime_checkable
class WithOwnChecks(Protocol):
    """An experiment that has more to say of a pass than comparing its tensors does."""

    def check_pass(
        self, verdict: Verdict, expectation: Expectation, candidate: Any, found: Mapping[Key, Value]
    ) -> None: ...


def run(job: Job, experiment: Experiment) -> Result:
    result = experiment.annotated(job.result(**_Run(job, experiment).fields()))
    if result.first_divergence:
        result.diagnosis += next_command(job, result.first_divergence)
    return result


class _Run:
    def __init__(self, job: Job, experiment: Experiment) -> None:
        self._job, self._experiment = job, experiment
        tolerance = Tolerance(experiment.eps, job.atol, job.rtol)
        self._verdict = Verdict(tolerance, job.mesh, job.case.options.ignore)
        self._verdict.micro_batches = job.accumulate
        self._verdict.setting.splits_batch = any(job.mesh.sizes.get(n, 1) > 1 for n in BATCH_AXES)
        self._proof = Proof(job, self._verdict)
        self._calibrator = Calibrator(experiment, job.seed_for("batches"))
        self._start = experiment.reference.state()
        self._batches: list[Batch] = []
        self._inexact: set[Key] = set()
        """The variables whose replicas have differed."""
        self._coverage = Coverage(experiment, job.mesh)
        self._earlier: Trace = {}
        """The reference's forward tensors of the step before."""
        self._fields: dict[str, Any] = {}

    def fields(self) -> dict[str, Any]:
        job, experiment, verdict = self._job, self._experiment, self._verdict
        verdict.expect(*experiment.checks)
        # The checkpoint is taken before the last step, so that there is optimizer state to lose
        # and the reference has already taken the step that follows.
        resumes = experiment.resumes and job.checkpoint and job.steps > 1
        if experiment.resumes:
            verdict.expect("checkpoint", asked=resumes)
        verdict.can_rerun = job.mode != "compiled"  # a rerun would not show a compiler's fault
        with scratch_folder("checkpoint") as folder:
            state, expectation = self._train(Path(folder) if resumes else None)
            self._calibrator.twin.drop()
            if resumes and not verdict.failed():
                collect()
                saved = (Path(folder), job.steps, state, self._inexact, expectation)
                checkpoint.resume(experiment, verdict, self._proof, *saved)
                del saved
        del state, expectation
        small = not worth_freeing({key: each.nbytes for key, each in self._start.items()})
        reruns = Reruns(experiment, job.mesh, self._start, self._batches)
        verdict.mesh = job.mesh
        verdict.lookalikes = partial(
            lookalikes, experiment, job.mesh, self._start, self._batches[0], {}
        )
        SecondLook(verdict, reruns, job.mode == "compiled").take(small, experiment.reruns_cheaply)
        if self._coverage.never_trained:
            problem = "no weight gets a gradient even in the reference, as with a detached loss"
            for check in ("gradient", "update"):
                verdict.fact(Key.named(check, "every weight"), 1, problem, if_so="inconclusive")
        self._fields["unexercised"] = list(self._coverage.unexercised(verdict.failed()))
        if layers := job.case.source.layers:
            verdict.note(f"--layers was used: only the first and last blocks ran, {layers} in all.")
        for note in [*experiment.notes, *self._calibrator.notes()]:
            verdict.note(note)
        return verdict.fields() | self._fields

    def _train(self, folder: Path | None) -> tuple[State, Expectation]:
        """Returns the state before the last step taken, and what was expected of that step."""
        job, verdict = self._job, self._verdict
        state = free = self._start
        progress(1)
        expectation = self._calibrator.expect(state)
        with self._experiment.candidate(job.mesh) as candidate:
            predicts_with = partial(self._calibrator.predicts_with, state, expectation)
            self._fields |= self._proof.begin(candidate, expectation, predicts_with)
            del predicts_with
            self._compare_first_copies(candidate)
            for step in range(1, job.steps + 1):
                if folder and step == job.steps and not verdict.failed():
                    cast(ResumingCandidate, candidate).save(folder)
                    collect()  # saving may have copied the model
                if (after := self._step(step, candidate, state, expectation)) is None:
                    break
                if job.steps > 2:
                    free = self._drift(free, after, expectation.batch)
                if step == job.steps or verdict.failed(besides=["placement"]):
                    break
                # Each step is judged by itself: the reference goes on from the candidate's state,
                # and keeps its own where `ignore=` let the candidate have none.
                state = {key: each for key, each in state.items() if key.role != "slot"} | after
                stepped = expectation.stepped.trace
                state |= {k: np.asarray(stepped[k]) for k in stepped if self._proof.hidden(k)}
                del expectation, after, stepped
                progress(step + 1)
                self._experiment.begin_step(step + 1)
                expectation = self._calibrator.expect(state)
        return state, expectation

    def _compare_first_copies(self, candidate: Candidate) -> None:
        for key, value in candidate.state().items():
            found, floor = join(value), Floor()
            if len(found.copies) > 1 and is_float(first := found.copies[0]):
                floor = distance(first) * eps_of(first.dtype)
            self._verdict.compare_copies(key, 0, found, floor)

    def _step(
        self, step: int, candidate: Candidate, state: State, expectation: Expectation
    ) -> State | None:
        """The candidate's state after the step; None if it had already failed, and then raised."""
        verdict, experiment, batch = self._verdict, self._experiment, expectation.batch
        vectors = {key.name: each for key, each in state.items() if key.role == "weight"}
        vectors |= {name: batch[name] for name in sorted(experiment.inputs.nudged)}
        verdict.biases = {name: each for name, each in vectors.items() if each.ndim == 1}
        verdict.lookalikes = partial(
            lookalikes, experiment, self._job.mesh, state, batch, self._earlier
        )
        self._earlier = {
            k: v for k, v in expectation.observed.trace.items() if k.check == "forward"
        }
        self._batches.append(batch)
        self._coverage.add(expectation, verdict.layouts)
        observation = candidate.observe(batch)
        seen, left_out = self._compare_pass(step, expectation, observation), observation.left_out
        del observation
        progress()
        if isinstance(experiment, WithOwnChecks):
            experiment.check_pass(verdict, expectation, candidate, seen)

        replays = experiment.eps > NARROW_EPS and experiment.reference.adaptive
        if not replays or expectation.skipped or verdict.failed(besides=["placement"]):
            replays, seen = False, {}
        try:
            found = dict(candidate.step(batch))
        except Exception as error:
            # Such as Keras' "No gradients provided": what failed before it says more.
            if not verdict.failed() or isinstance(error, CrashError):
                raise
            verdict.note(f"The candidate's training step then raised {in_a_sentence(error)}.")
            return None
        after = stored_joins((key, join(value)) for key, value in candidate.state().items())
        self._inexact |= {key for key, each in after.items() if len(each.copies) > 1}
        found |= stored_joins((k, v.mapped(partial(change, state, k))) for k, v in after.items())
        stepped = expectation.stepped
        if replays:
            stepped = self._calibrator.replayed(state, expectation, {**seen, **found})
            verdict.note("The update is judged by the reference's optimizer on these gradients.")
        unseen = {k: "" for k in stepped.trace if self._proof.hidden(k)}
        unseen |= {k: why for k, why in left_out.items() if k in stepped.trace}
        did = Step(found, unseen, feeds_later_steps=self._job.steps > 1)
        judge_step(verdict, step, stepped, did)
        self._proof.reread(candidate.holdings(), step)
        progress()
        return {key: each.first for key, each in after.items() if each.first is not None}

    def _compare_pass(
        self, step: int, expectation: Expectation, observation: Observation[Value]
    ) -> Mapping[Key, Value]:
        """Returns what was compared of the candidate's pass."""
        expected, trace = expectation.observed, dict(observation.trace)
        if expectation.skipped:
            self._verdict.note(f"Loss scaling skips step {step}.")
        for key in [k for k in trace if k.check == "gradient"] if expectation.skipped else ():
            self._verdict.waive(waivers.SKIPPED_STEP, step, key)
            del trace[key]
        guessed = {key for key in trace if key.role in self._experiment.guessed}
        return judge_step(self._verdict, step, expected, Step(trace, observation.left_out, guessed))

    def _drift(self, free: State, candidate: State, batch: Batch) -> State:
        """Step the reference that has never been reset, and note how far apart the two are."""
        reference = self._experiment.reference
        reference.load(free)
        reference.step(batch)
        free = reference.state()
        reference.unload()
        pairs = [(each, candidate.get(key)) for key, each in free.items() if key.role == "weight"]
        gaps = [distance(a, b).two for a, b in pairs if b is not None and a.shape == b.shape]
        size = np.linalg.norm([distance(each).two for each, _ in pairs])
        self._fields.setdefault("drift", []).append(float(np.linalg.norm(gaps) / (size or 1)))
        return free
