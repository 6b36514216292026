"""Judges the steps once both sides have the same data, and how the candidate came by its own."""

import contextlib
import functools

from parity.judge.diagnosis import Cause
from parity.judge.summary import first_failure
from parity.judge.verdict import Verdict
from parity.subjects.script import sparing
from parity.subjects.script.comparison import Comparison
from parity.subjects.script.feeding.feeding import CannotFeed, Feeding
from parity.subjects.script.judging import data, repeats
from parity.subjects.script.judging.outputs import ROWS
from parity.subjects.script.judging.steps import Judged
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.readers import Side
from parity.subjects.script.questions import Questions
from parity.subjects.script.recording import Rank
from parity.subjects.script.request import Script
from parity.subjects.script.running.outcome import Unfinished
from parity.subjects.script.running.runs import Runs

_ADVICE = "Give a --reference that draws the same global batch by itself"


class OnTheSameData:
    def __init__(
        self, script: Script, runs: Runs, opening: Verdict, survey: Rank, ranks: list[Rank]
    ) -> None:
        """`opening` is the verdict on what comes before the first step."""
        self._script, self._runs, self._opening = script, runs, opening
        self._survey, self._ranks = survey, ranks
        self.feeding = Feeding(runs, survey, ranks, opening.mesh, isinstance(script.candidate, str))
        self.notes: list[str] = []

    def judged(self, placement: Placement, drawn: set[str], questions: Questions) -> Judged:
        try:
            return self._judged(placement, drawn, questions) or Judged(self._opening)
        except CannotFeed as error:
            problem = f"the reference could not be fed {error}. {_ADVICE}"
            self._opening.fact(ROWS, 1, problem, if_so="inconclusive")
            return Judged(self._opening)

    def _judged(self, placement: Placement, drawn: set[str], questions: Questions) -> Judged | None:
        opening, feeding = self._opening, self.feeding
        sides = feeding.reference, feeding.candidate
        if feeding.candidate.is_known:
            data.judge_same_work(opening, feeding.candidate)
        if opening.failed():
            return None
        compare = functools.partial(Comparison, self._runs, placement, self._ranks, drawn, {}, "")
        written = feeding.compare(compare, may_feed=not self._script.same_data)
        self.notes += feeding.notes()
        if not feeding.level:
            repeats.refuse(repeats.data_apart(self._survey, written.base))
        data.judge_epochs(opening, *sides, one_data_set=feeding.level in (None, "indices"))
        if feeding.level in ("samples", "batches"):
            data.judge_own_data_sets(opening, *sides)
        if len(self._ranks) > 1 and not opening.failed():
            data.judge_next_epoch(opening, *sides, self._cut_short)
        if opening.failed():
            return None
        judged = questions.ask(written)
        if first := first_failure(judged.verdict.rows):
            compared = judged.verdict.first_failure()
            feeding.doubt(first, compared.factor if compared else None, written)
            judged.verdict.diagnosis += map(Cause, feeding.diagnosis(first))
            if first.check in ("forward", "loss") and feeding.level:
                data.judge_model_axis(judged.verdict, placement, feeding.candidate)
        return judged

    def _cut_short(self, batches: int) -> Side | None:
        """None if the script has no second epoch."""
        if isinstance(command := self._script.candidate, str):
            with contextlib.suppress(Unfinished):
                purpose, orders = "to see its next epoch", {"steps": 2, "counts_skipped": True}
                orders |= sparing.AFTER_THE_START
                return Side(self._runs.candidate(command, purpose, epoch_length=batches, **orders))
        return None
