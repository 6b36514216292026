"""One candidate against the reference: which runs that takes, and what comes of them."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from parity.core.arrays import eps_of
from parity.core.errors import CaseError, UsageError
from parity.core.mesh import Mesh
from parity.core.wording import count
from parity.judge import constants
from parity.judge.diagnosis import Cause
from parity.judge.placement import split_fraction
from parity.judge.summary import first_failure
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.subjects.script import loops, sparing
from parity.subjects.script.comparison import Comparison
from parity.subjects.script.judging import remarks, repeats
from parity.subjects.script.judging.border import Saved
from parity.subjects.script.judging.evaluation import ends_an_epoch, not_reached
from parity.subjects.script.judging.expected import dtype_of_run
from parity.subjects.script.judging.idle import Training
from parity.subjects.script.judging.start import (
    StartJudge,
    judge_placement,
    leave_out_quantised,
    left_empty,
)
from parity.subjects.script.judging.steps import Judged
from parity.subjects.script.matching.outputs import Layers
from parity.subjects.script.matching.placement import Placement, place
from parity.subjects.script.matching.rules import Rules
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.narrowing import next_command
from parity.subjects.script.questions import Questions
from parity.subjects.script.recording import Rank, open_recording
from parity.subjects.script.request import Script
from parity.subjects.script.running.outcome import Unfinished
from parity.subjects.script.running.runs import Runs
from parity.subjects.script.same_data import OnTheSameData

_INFERS = "The script has no optimizer, so all calls of its model are judged as one step."
_SET_UP_ANEW = " Those before its last model was made or wrapped are left out."
_NO_DROPOUT = "Dropout is off on both sides. Its rates, and who would share a mask, are compared."


class Job:
    def __init__(self, script: Script, runs: Runs, saved: Saved | None = None) -> None:
        """A candidate that resumes has to begin with what was `saved`."""
        self._script, self._runs, self._saved = script, runs, saved
        self.notes: list[str] = []
        self.facts: dict[str, Any] = {"backend": "torch", "world_size": 1, "dtype": "float32"}
        self.facts |= {"optimizer": "none", "steps": script.steps or constants.SCRIPT_STEPS}

    def fields(self) -> dict[str, Any]:
        script, self._runs.compiles = self._script, False
        if isinstance(script.candidate, Path):
            ranks = self._recorded(script.candidate)
            self._describe(survey := self._runs.survey(self.facts["steps"]))
            self._runs.room.refuse_unless_it_fits(survey, sums=False)
        else:
            self._describe(survey := self._survey())
            self._make_room(survey)
            ranks = self._runs.candidate(
                script.candidate, steps=len(survey.steps), counts_skipped=True
            )
            self._runs.room.refuse_unless_it_fits_in_memory(ranks)
            if script.steps and not self._runs.goes_on and ends_an_epoch(ranks[0]):
                self._runs.goes_on, steps = True, len(survey.steps)
                purpose = "and on to what follows its epoch"
                ranks = self._runs.candidate(
                    script.candidate, purpose, steps=steps, counts_skipped=True
                )
        if not loops.compile_alike(survey, ranks):
            survey, ranks = self._compiled(survey, ranks)
        survey, notes = self._runs.beside(survey, ranks)
        self._describe(survey)
        self.survey, self.ranks = survey, ranks
        loops.refuse_other_accumulation(survey, ranks)
        self.notes += [*notes, *loops.notes(survey, ranks)]
        self.facts |= {"backend": ranks[0].header.backend, "sides": remarks.sides(survey, ranks)}
        self.facts["device"] = remarks.shared_device(self.facts["sides"])
        opening = Verdict(Tolerance(eps_of("float32")), self._mesh_of(len(ranks)))
        self._expect(opening, survey)
        self._opening, self._questions = opening, Questions(script, opening, self.facts, self.notes)
        self._questions.learn_from(survey, ranks)
        for key, problem in left_empty(ranks):
            opening.fact(key, 0, problem)
        if opening.failed():  # such a shard could not be placed by its values
            return opening.fields()
        self.placement = placement = self._placed(ranks)
        plan = placement.plan()
        self.facts |= {"plan": plan, "split_fraction": split_fraction(plan)}
        judged = self._judged(placement, ranks)
        verdict, first = judged.verdict, first_failure(judged.verdict.rows)
        if first and placement.doubt and first.check not in ("start", "data", "precision"):
            raise CaseError(
                f"{placement.doubt} Taken as blocks in the order of the ranks, {first.check} fails "
                f"at {first.name}."
            )
        is_fed = self.facts["sides"]["reference"].fed_from
        if first and not is_fed and first.check in ("data", "loss"):
            self._refuse_if_unseeded(weights=False)
        if first and first.check == "data" and survey.steps[1].traced and not script.same_data:
            loops.refuse_larger_batch(survey, ranks)
        if first and not is_fed and (cause := remarks.draws_at_random(self._wholes, first)):
            raise CaseError(cause)
        if first:
            verdict.diagnosis += map(Cause, remarks.batch_statistics(self._wholes, first))
        if any(each.dropout for each in survey.steps.values()):
            self.notes.insert(0, _NO_DROPOUT)
        ours, theirs = self._questions.dtypes.values()
        if ours != theirs:
            said = f"The candidate computes in {theirs}, and the reference in {ours}."
            self.notes.append(said)
            if first and eps_of(theirs) > verdict.tolerance.eps:
                verdict.diagnosis.append(f"{said} If that is meant, say --dtype {theirs}.")
        if first and not script.then:
            verdict.diagnosis += next_command(script, first, len(ranks), plan)
        fields = verdict.fields() | {"unexercised": judged.unexercised}
        is_repeat = script.reference.split() == str(script.candidate).split()
        tested = remarks.what_was_tested(self.facts["sides"], plan, is_repeat)
        self.notes += remarks.other_versions(self._runs.ranks_of(survey)[0], ranks[0])
        if fields["status"] == "pass":
            if not survey.steps[1].infers:
                judged.unexercised += not_reached(ranks, self._runs.goes_on)
            tested += " The sides are bit for bit the same." * self._questions.is_bit_for_bit
            return fields | {"message": f"{tested} {fields['message']}".strip()}
        self.notes.append(tested)
        return fields

    def _expect(self, opening: Verdict, survey: Rank) -> None:
        infers = opening.has_no_backward = survey.steps[1].infers
        opening.expect("checkpoint" if self._saved else "start", "data", "placement", "forward")
        if infers:
            opening.expect("outputs")
            self.facts |= {"steps": 1, "optimizer": "none"}
            self.notes.append(_INFERS + _SET_UP_ANEW * survey.steps[1].dry)
        elif self._script.dtype == "int8":
            raise UsageError("--dtype int8 is for scripts with no optimizer")
        else:
            opening.expect("loss", "gradient", "update")
        if self._script.metrics:
            opening.expect("metric")

    def _recorded(self, folder: Path) -> list[Rank]:
        ranks = open_recording(folder)
        if problems := [each.end.problem for each in ranks if each.end and each.end.problem]:
            raise CaseError(f"The candidate was stopped: {problems[0]}.")
        taken = sum(not each.skipped for each in ranks[0].steps.values())
        if taken < self.facts["steps"]:
            raise UsageError(f"{folder}: it holds {count(taken, 'step')}; pass --steps {taken}")
        self.facts["steps"] = taken
        return ranks

    def _survey(self) -> Rank:
        """The reference as it is written, for as many steps as it takes to train every weight."""
        survey = self._runs.survey(self.facts["steps"])
        if survey.steps[1].infers:
            return survey
        if survey.evaluations and not (self._script.steps or self._runs.goes_on):
            with contextlib.suppress(Unfinished):  # only a second evaluation shows what is stale
                survey = self._runs.survey(self.facts["steps"] + 1)
                self.facts["steps"] += 1
        if self._script.steps or not Training(Wholes(survey), survey).wants_more:
            return survey
        try:
            longer = self._runs.survey(constants.MOST_SCRIPT_STEPS)
        except Unfinished as error:
            if error.taken <= len(survey.steps):
                return survey
            longer = self._runs.survey(error.taken, counts_skipped=True)
        needed = Training(Wholes(longer), longer).steps_needed
        if needed > len(survey.steps):
            is_all = needed >= len(longer.steps)
            survey = longer if is_all else self._runs.survey(needed, counts_skipped=True)
            self.facts["steps"] = sum(not each.skipped for each in survey.steps.values())
        return survey

    def _make_room(self, survey: Rank) -> None:
        """Sums are for what can be judged in float64, against a reference that is not joined."""
        runs, script = self._runs, self._script
        first = survey.steps[1]
        is_plain = survey.header.world_size == 1 and not (first.uncompiled or first.traced)
        is_plain &= not script.is_fixed and dtype_of_run(survey) != "float64"
        runs.sums = runs.may_sum and is_plain and sparing.is_large(survey, "output")
        runs.room.refuse_unless_it_fits(survey, runs.sums)
        self.notes += [sparing.OF_SUMS] * runs.sums

    def _compiled(self, survey: Rank, ranks: list[Rank]) -> tuple[Rank, list[Rank]]:
        """The first runs had compilation off, and it is what the sides differ in."""
        self._runs.compiles, command, steps = True, self._script.candidate, len(survey.steps)
        if loops.compiled_by([survey]):
            survey = self._runs.survey(steps, counts_skipped=True)
        if loops.compiled_by(ranks) and isinstance(command, str):
            ranks = self._runs.candidate(command, "compiled", steps=steps, counts_skipped=True)
        return survey, ranks

    def _describe(self, survey: Rank) -> None:
        self._wholes = Wholes(survey)
        kinds = {
            name.lower() for step in survey.steps.values() for name in step.optimizers.values()
        }
        self.facts |= {"backend": survey.header.backend, "optimizer": "+".join(sorted(kinds))}

    def _mesh_of(self, size: int) -> Mesh:
        mesh = self._script.mesh or Mesh((size,))
        if mesh.size != size:
            raise UsageError(f"--mesh {mesh} has {mesh.size} ranks, and the candidate has {size}")
        self.facts |= {"world_size": size, "mesh": mesh.sizes}
        return mesh

    def _placed(self, ranks: Sequence[Rank]) -> Placement:
        self._runs.progress("Finding each shard in the reference's weights")
        rules = Rules(self._script.layout, self._opening.mesh)
        try:
            placement = place(self._wholes, ranks, rules)
        except CaseError:
            self._refuse_if_unseeded()
            raise
        if not (followers := Wholes(self._wholes.survey, followers=True)).names.is_empty:
            placement.followers = place(followers, ranks, rules)
        return placement

    def _judged(self, placement: Placement, ranks: list[Rank]) -> Judged:
        opening, stated = self._opening, self._script.stated_dtype
        if self._script.dtype == "int8":
            leave_out_quantised(opening, placement)
        judge_placement(opening, placement, ranks)
        if opening.failed(besides=["replicas"]):
            if placement.lacking:
                self._refuse_if_unseeded()
            return Judged(opening)
        if self._saved:
            self._saved.judge(opening, placement, ranks)
            return Judged(opening) if opening.failed() else self._unfed(placement, ranks, set())
        purpose = "with other random numbers, to see which weights are drawn"
        orders = {"steps": 1, "counts_skipped": True, "redrawn": True}
        redrawn = functools.cache(lambda: self._runs.reference(purpose, **orders))
        start = StartJudge(opening, placement, redrawn, eps_of(stated) if stated else 0.0)
        start.judge([Layers(each, placement) for each in ranks])
        if opening.failed():
            return Judged(opening)
        if redrawn.cache_info().currsize:
            self._runs.forget(lambda line: True, redrawn())
        if self._wholes.survey.steps[1].infers:
            return self._unfed(placement, ranks, start.drawn)
        on_data = OnTheSameData(self._script, self._runs, opening, self._wholes.survey, ranks)
        judged = on_data.judged(placement, start.drawn, self._questions)
        self.facts["sides"]["reference"].fed_from = on_data.feeding.level
        self.notes[:0] = on_data.notes
        return judged

    def _unfed(self, placement: Placement, ranks: list[Rank], drawn: set[str]) -> Judged:
        written = Comparison(self._runs, placement, ranks, drawn, {}, "", lambda _: {})
        repeats.refuse(repeats.data_apart(self._wholes.survey, written.base))
        return self._questions.ask(written)

    def _refuse_if_unseeded(self, weights: bool = True) -> None:
        """Ranks that set no seed can't be expected to draw what one process does."""
        is_one_process = self._wholes.survey.steps[1].traced  # and so has the reference's seed
        seed = self._script.seed if is_one_process else self._script.seed + 1
        other = self._runs.reference("to see if it is seeded", seed=seed, steps=self.facts["steps"])
        survey, apart = self._wholes.survey, repeats.weights_apart(self._wholes, other)
        if weights:
            repeats.refuse(apart)
        repeats.refuse(repeats.data_apart(survey, other))
        if not apart and not survey.steps[1].random:
            repeats.refuse(repeats.loss_apart(survey, [other], self._opening.tolerance.eps))
