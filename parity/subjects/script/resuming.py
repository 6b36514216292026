"""`--then`: the steps up to the checkpoint are one job, and those after it another.

For the second, the reference takes the earlier steps unrecorded, and is given the weights and slots
that the candidate had then. The resumed run is given nothing, and has to have loaded them.
"""

from dataclasses import replace
from typing import Any

from parity.core.arrays import eps_of
from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.wording import count
from parity.judge.constants import MOST_SCRIPT_STEPS
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.subjects.script.border import Moment
from parity.subjects.script.judging.border import Saved, moments_of, nearest
from parity.subjects.script.judging.outputs import ROWS
from parity.subjects.script.lines import BY_HAND
from parity.subjects.script.matching.rows import match_rows
from parity.subjects.script.one_job import Job
from parity.subjects.script.recording import Rank
from parity.subjects.script.request import Script
from parity.subjects.script.running.outcome import Unfinished
from parity.subjects.script.running.runs import Runs

_ONLY_FOR = "--then is for torch scripts that call a module and step a torch.optim.Optimizer."
_DATA_AGAIN = "The resumed run begins the data again: skip the batches that were trained on."
_DATA_ELSEWHERE = (
    "The resumed run goes on at another place in the data. Look at the epoch, the batches that it "
    "skips, and the random numbers that shuffle or make the data."
)
_NOT_FED = (
    "The reference does not draw the candidate's data by itself. It is not fed after a checkpoint, "
    "since that would hide a lost place in the data. Give as --reference the candidate's command "
    "without the break."
)


class ResumedJob:
    def __init__(self, script: Script, runs: Runs) -> None:
        self._script, self._runs, self._job = script, runs, Job(script, runs)

    @property
    def notes(self) -> list[str]:
        return self._job.notes

    @property
    def facts(self) -> dict[str, Any]:
        return self._job.facts

    def fields(self) -> dict[str, Any]:
        script, runs, first = self._script, self._runs, str(self._script.candidate)
        assert script.then
        runs.compiles = False
        survey = runs.survey(1)
        facts = survey.steps[1]
        if not (facts.roots and not facts.traced and survey.header.backend == "torch"):
            raise CaseError(_ONLY_FOR)
        if facts.uncompiled or facts.infers or BY_HAND in facts.optimizers.values():
            raise CaseError(_ONLY_FOR)
        moments = moments_of(runs.to_its_end(first))
        start = moments_of(runs.resumed(script.then))[0]
        moment = nearest(moments, start)
        if not (moment and moment.step):
            return _not_loaded(is_the_first=moment is not None)
        steps = None if moment.taken >= MOST_SCRIPT_STEPS else max(1, moment.taken)
        self._job = before = Job(replace(script, steps=steps, metrics={}), runs)
        if (fields := before.fields())["status"] != "pass":
            return fields | {"message": f"Before the checkpoint: {fields['message']}"}
        placement = before.placement.on(runs.to_its_end(first, moment.name))
        ended = next((e for e in moments if e.step == moment.step and e.is_over), moment)
        saved = Saved.written(runs.folder(), placement, ended)
        runs.resume(moment.step, saved.tensors.path.parent)
        self._job = Job(replace(script, candidate=script.then, mesh=None), runs, saved)
        try:
            fields = self._job.fields()
        except Unfinished as error:
            message = f"After step {moment.step}, where the checkpoint is from: {error}"
            raise Unfinished(error.status, message, error.details) from None
        return self._explained(fields, before, moment)

    def _explained(self, fields: dict[str, Any], before: Job, moment: Moment) -> dict[str, Any]:
        earlier, ranks = before.ranks, self._job.ranks
        self.notes[:0] = [
            f"The second command takes up after step {moment.step}, and steps are counted from "
            f"there. Before that, {count(len(earlier[0].steps), 'step')} passed.",
            *_random_stream(earlier, self._job.survey, ranks),
        ]
        check = fields["first_divergence"].check if fields["first_divergence"] else ""
        if check in ("data", "loss") and before.facts["sides"]["reference"].fed_from:
            raise CaseError(_NOT_FED)
        if check == "data" and fields["first_divergence"].tensor == ROWS.name:
            mesh = Mesh((len(ranks),))
            at_first = match_rows(before.survey, ranks, 1, mesh)
            starts_over = at_first.compared and not at_first.problem
            fields["diagnosis"] = [_DATA_AGAIN if starts_over else _DATA_ELSEWHERE]
        return fields


def _not_loaded(is_the_first: bool) -> dict[str, Any]:
    verdict = Verdict(Tolerance(eps_of("float32")), Mesh((1,)))
    problem = (
        "the resumed run has the candidate's first ones, so it has loaded nothing"
        if is_the_first
        else "the resumed run's are not those of any step of the candidate. They were not loaded, "
        "or were saved in a narrower type"
    )
    verdict.fact(Key.named("checkpoint", "the weights"), 0, problem)
    return verdict.fields()


def _random_stream(earlier: list[Rank], reference: Rank, ranks: list[Rank]) -> list[str]:
    """Dropout is off, but tells which masks it would have drawn."""
    at_first, unbroken, resumed = (
        [each.mask for each in run.steps[1].dropouts or ()][:1]
        for run in (earlier[0], reference, ranks[0])
    )
    is_comparable = reference.header.world_size == len(earlier) == len(ranks)
    if not resumed or resumed == [None]:
        return []
    if resumed == at_first != unbroken:
        return ["The random stream restarts, so dropout would draw its first masks again."]
    if is_comparable and resumed != unbroken:
        return ["The random stream does not carry on, so dropout would draw other masks."]
    return []
