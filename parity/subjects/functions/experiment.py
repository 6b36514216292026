"""What the experiments of `Pair` and `Derivatives` share."""

import copy
from abc import abstractmethod
from collections.abc import Collection, Mapping

import numpy as np

from parity import frameworks
from parity.calibrate.expectation import Expectation
from parity.core.arrays import eps_of, identical, is_float, is_whole
from parity.core.errors import CaseError, in_a_sentence
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.pieces import Value
from parity.core.results import Result
from parity.core.sides import Batch, Experiment, GivenInputs
from parity.core.wording import listed
from parity.judge.constants import UNSTEADY
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.launch.remote import Remote
from parity.subjects.functions.calling import FunctionReference, FunctionSide, cast


class FunctionExperiment(Experiment):
    checks = ()
    has_samples = False
    reference: FunctionReference
    _exact = False

    def __init__(self, job: Job, given: Batch, batch: Batch, nudged: Collection[str]) -> None:
        """`given` are the subject's tensors, and `batch` is what both sides are called with."""
        self.job, self.eps, self.notes = job, eps_of(job.dtype), []
        self.calibrated = job.atol is None and job.rtol is None
        self.inputs = GivenInputs(batch, frozenset(nudged if self.calibrated else ()))
        self.reference = self._reference(float64=False)
        self._times: dict[str, float] = {}
        outputs = {k: v for k, v in self.reference.observe(batch).trace.items() if v is not None}
        if not outputs:
            raise CaseError("the reference returned no tensors, so there is nothing to compare")
        if self.calibrated:
            self._look_for_randomness(batch, outputs)
        ids = {name: each for name, each in given.items() if is_float(each) and is_whole(each)}
        if lost := [
            name for name, each in cast(ids, job.dtype).items() if np.any(each != ids[name])
        ]:
            self.notes.append(
                f"{job.dtype} rounds the whole numbers of {listed(lost)}, on both sides."
            )

    @abstractmethod
    def _reference(self, float64: bool) -> FunctionReference: ...

    def twin(self) -> FunctionReference | None:
        return self._reference(float64=True) if self.calibrated else None

    def exactly(self) -> "FunctionExperiment | None":
        if not frameworks.load(self.job.backend).WIDENS_CASTS:
            return None
        exact = copy.copy(self)
        exact._exact = True
        return exact

    def check_pass(
        self,
        verdict: Verdict,
        expectation: Expectation,
        candidate: FunctionSide | Remote,
        found: Mapping[Key, Value],
    ) -> None:
        batch = expectation.batch
        self._times["reference"] = self.reference.seconds(batch)
        try:
            times = (
                candidate.each("seconds", batch)
                if isinstance(candidate, Remote)
                else [candidate.seconds(batch)]
            )
            self._times["candidate"] = max(times)
        except Exception as error:
            # One that shards a shared module in place, say, can be judged all the same.
            verdict.note(f"The candidate is not timed: a second call gave {in_a_sentence(error)}.")

    def annotated(self, result: Result) -> Result:
        result.times = self._times
        return result

    def _look_for_randomness(self, batch: Batch, outputs: Mapping[Key, np.ndarray]) -> None:
        again, reseeded = (self.reference.observe(batch, reseed).trace for reseed in (0, 1))
        unsteady = []
        for key, value in outputs.items():
            same, other = again.get(key), reseeded.get(key)
            self.random |= other is None or not identical(value, other)
            if same is not None and same.shape == value.shape and is_float(value):
                rounding = max(self.eps, eps_of(value.dtype)) * distance(value).two
                unsteady += [key.name] * (distance(value, same).two > UNSTEADY * rounding)
        self.reference.random = self.random
        if unsteady:
            self.notes.append(
                "Two calls of the reference with the same inputs and seed gave different values "
                f"of {listed(unsteady)}, which widens the floor."
            )
