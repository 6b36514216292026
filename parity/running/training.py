"""Steps a reference and a candidate side by side, and judges every step."""

import functools
import gc
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from parity.errors import Skip, summary_of
from parity.jobs import Job
from parity.judge.floors import Floor, distance
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict, listed
from parity.running import proof
from parity.running.expectation import Calibrator, Expectation, Expected, changes
from parity.running.float64 import survival
from parity.running.sides import Batch, Candidate, Experiment, State
from parity.spill import stored
from parity.torch_modules.partials import partial_sums
from parity.trace import Key, Trace, eps_of, is_float
from parity.workers.process import CrashError, WorkerError

_OUTPUTS = ("output", "output (training)")


def run(job: Job, experiment: Experiment) -> dict[str, Any]:
    """The fields of the job's `Result`."""
    return _Run(job, experiment).fields()


class _Run:
    def __init__(self, job: Job, experiment: Experiment) -> None:
        self._job, self._experiment = job, experiment
        tolerance = Tolerance(experiment.eps, job.atol, job.rtol)
        self._verdict = Verdict(tolerance, job.world_size, job.case.options.ignore)
        self._calibrator = Calibrator(experiment, job.seed_for("batches"))
        self._start = experiment.reference.state()
        self._batches: list[Batch] = []
        self._fields: dict[str, Any] = {}

    def fields(self) -> dict[str, Any]:
        job, experiment, verdict = self._job, self._experiment, self._verdict
        verdict.expect("forward", "loss", "gradient", "update")
        if experiment.resumes:
            verdict.expect("checkpoint")
        # The checkpoint is taken before the last step, so that there is optimizer state to lose
        # and the reference has already taken the step that follows.
        resumes = experiment.resumes and job.checkpoint and job.steps > 1
        with tempfile.TemporaryDirectory(prefix="parity-checkpoint-") as folder:
            state, expectation = self._train(Path(folder) if resumes else None)
            self._calibrator.twin.drop()
            if resumes and not verdict.failed():
                gc.collect()
                self._resume(Path(folder), state, expectation)
        del state, expectation
        if (first := verdict.first_failure()) and (
            sentence := survival(job, experiment, self._start, self._batches, first)
        ):
            verdict.diagnosis.append(sentence)
        self._add_notes()
        return verdict.fields() | self._fields

    def _train(self, folder: Path | None) -> tuple[State, Expectation]:
        """Returns the state before the last step taken, and what was expected of that step."""
        job, verdict = self._job, self._verdict
        state = free = self._start
        expectation = self._calibrator.expect(state)
        with self._experiment.candidate(job.world_size) as candidate:
            predicts_with = functools.partial(self._calibrator.predicts_with, state, expectation)
            self._fields |= proof.prove(job, candidate, expectation, verdict, predicts_with)
            del predicts_with
            self._compare_copies(0, candidate, {})
            for step in range(1, job.steps + 1):
                if folder and step == job.steps and not verdict.failed():
                    candidate.save(folder)
                    gc.collect()  # a model is full of cycles, and saving may have copied one
                if (after := self._step(step, candidate, state, expectation)) is None:
                    break
                if job.steps > 2:
                    free = self._drift(free, after, expectation.batch)
                if step == job.steps or verdict.failed(besides=["placement"]):
                    break
                # Each step is judged by itself: the reference goes on from the candidate's state.
                state = _completed(state, after)
                del expectation, after
                expectation = self._calibrator.expect(state)
        return state, expectation

    def _step(
        self, step: int, candidate: Candidate, state: State, expectation: Expectation
    ) -> State | None:
        """The candidate's state after the step; None if it had already failed, and then raised."""
        verdict, experiment = self._verdict, self._experiment
        verdict.weights = {name: each for name, each in state.weights.items() if each.ndim == 1}
        self._batches.append(expectation.batch)
        observation = candidate.observe(expectation.batch)
        trace = observation.trace
        if expectation.skipped:
            verdict.note(f"Loss scaling skips step {step}: its gradients are not compared.")
            trace = {key: value for key, value in trace.items() if key.check != "gradient"}
        reference, trace = self._comparable(expectation.observed, trace, observation.left_out)
        verdict.compare(step, reference, trace, expectation.observed.floors)

        replays = experiment.eps > 1e-4 and experiment.reference.adaptive
        replays &= not (expectation.skipped or verdict.failed(besides=["placement"]))
        gradients = trace if replays else {}
        del observation, trace
        try:
            found = candidate.step(expectation.batch)
        except Exception as error:
            # Such as Keras' "No gradients provided": what failed before it says more.
            if not verdict.failed() or isinstance(error, CrashError):
                raise
            cause = error.summary if isinstance(error, WorkerError) else summary_of(error)
            verdict.note(f"The candidate's training step then raised {cause}")
            return None
        after = candidate.state()
        found |= stored(changes(state, after))
        stepped = expectation.stepped
        if replays:
            stepped = self._calibrator.replayed(state, expectation, gradients, found)
            verdict.note("The update is judged by the reference's optimizer on these gradients.")
        verdict.compare(step, stepped.trace, found, stepped.floors)
        self._compare_copies(step, candidate, stepped.floors)
        proof.reread(candidate.holdings(), self._job.world_size, step, verdict)
        return after

    def _comparable(
        self, expected: Expected, trace: Trace, left_out: Mapping[str, str]
    ) -> tuple[Trace, Trace]:
        """Without what could not be captured. The model's own outputs are never left out so."""
        reference = expected.trace

        def passes(key: Key) -> bool:
            return self._verdict.passes(key, reference[key], trace[key], expected.floors.get(key))

        reasons = {**left_out, **partial_sums(reference, trace, passes)}
        for key in reference.keys() ^ trace.keys():
            if key.check == "forward" and key.layer not in _OUTPUTS:
                reasons.setdefault(key.name, "only one side calls this layer where it can be seen")
        for reason in dict.fromkeys(reasons.values()):
            names = sorted(name for name, each in reasons.items() if each == reason)
            self._verdict.note(f"Left out {listed(names)}: {reason}.")
        reference, trace = (
            {key: value for key, value in each.items() if key.name not in reasons}
            for each in (reference, trace)
        )
        return reference, trace

    def _compare_copies(self, step: int, candidate: Candidate, floors: dict[Key, Floor]) -> None:
        for name, copies in candidate.copies().items():
            floor = floors.get(Key("update", name)) or floors.get(Key("state", name)) or Floor()
            if is_float(copies[0]):
                floor |= distance(copies[0]) * eps_of(copies[0].dtype)
            self._verdict.compare_copies(step, name, copies, floor)

    def _drift(self, free: State, candidate: State, batch: Batch) -> State:
        """Step the reference that has never been reset, and note how far apart the two are."""
        reference = self._experiment.reference
        reference.load(free)
        reference.step(batch)
        free = reference.state()
        reference.unload()
        pairs = [(each, candidate.weights.get(name)) for name, each in free.weights.items()]
        gaps = [distance(a, b).two for a, b in pairs if b is not None and a.shape == b.shape]
        size = np.linalg.norm([distance(each).two for each in free.weights.values()])
        self._fields.setdefault("drift", []).append(float(np.linalg.norm(gaps) / (size or 1)))
        return free

    def _resume(self, folder: Path, saved: State, expectation: Expectation) -> None:
        """Reload at another world size, and take the last step again."""
        verdict, step, size = self._verdict, self._job.steps, self._experiment.resume_size
        if size is None:
            return
        try:
            with self._experiment.candidate(size) as candidate:
                candidate.restore(folder)
                gc.collect()
                loaded = candidate.state()
                when = f"after a load at world size {size}: "
                proof.reread(candidate.holdings(), size, step, verdict, when=when)
                verdict.compare(step, *_as_stored(saved, loaded), {})
                if verdict.failed():
                    return
                candidate.step(expectation.batch)
                after = replace(candidate.state(), buffers={})
        except Skip as reason:
            verdict.note(f"The checkpoint was not reloaded: {reason}.")
            return
        # Seed state is in no checkpoint, so a model that draws would take another step.
        if any(
            not np.array_equal(saved.buffers[n], loaded.buffers.get(n, ())) for n in _seeds(saved)
        ):
            verdict.note(
                "A checkpoint holds no seed state: the step after the reload is not compared."
            )
            return
        found = _after_reload(Expected(stored(changes(saved, after)), {})).trace
        expected = _after_reload(expectation.stepped)
        verdict.compare(step, {key: expected.trace[key] for key in found}, found, expected.floors)

    def _add_notes(self) -> None:
        calibrator, verdict = self._calibrator, self._verdict
        for note in [*self._experiment.notes, *calibrator.twin.notes]:
            verdict.note(note)
        if calibrator.moved:
            how = "redrawn" if self._experiment.inputs.generated else "shifted or replaced"
            verdict.note(f"Samples on a tie of ReLU, max or top-k, {how}: {calibrator.moved}.")
        if calibrator.still_tied:
            verdict.note(
                f"Samples still near a tie: {calibrator.still_tied}. A gradient may rightly jump "
                "there; a smaller batch has fewer."
            )


def _completed(model: State, state: State) -> State:
    """The candidate's values, with the reference's where `ignore=` let the candidate have none."""
    return State(model.weights | state.weights, model.buffers | state.buffers, state.slots)


def _seeds(state: State) -> list[str]:
    return [name for name in state.buffers if name.rpartition("/")[2].startswith("seed")]


def _as_stored(saved: State, loaded: State) -> tuple[Trace, Trace]:
    seeds = _seeds(saved)
    saved_trace, loaded_trace = (
        {
            Key("checkpoint", name): value
            for name, value in {**each.weights, **each.buffers, **each.slots}.items()
            if name not in seeds
        }
        for each in (saved, loaded)
    )
    return dict(saved_trace), dict(loaded_trace)


def _after_reload(expected: Expected) -> Expected:
    def renamed(key: Key) -> Key:
        return Key("checkpoint", f"{key.name} (a step after the reload)")

    return Expected(
        {renamed(key): value for key, value in expected.trace.items()},
        {renamed(key): floor for key, floor in expected.floors.items()},
    )
