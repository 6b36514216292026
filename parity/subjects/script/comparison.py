"""One run of the candidate against the reference's runs from its weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from parity.core.arrays import eps_of
from parity.judge import constants
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.subjects.script.judging import clipping, ties
from parity.subjects.script.judging.expected import Question, References
from parity.subjects.script.judging.given import write_given
from parity.subjects.script.judging.steps import Judged, judge_steps
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.pool import OnlySummed
from parity.subjects.script.recording import Rank
from parity.subjects.script.running.outcome import Unfinished
from parity.subjects.script.running.runs import Runs
from parity.subjects.script.sparing import Steady, is_last_result, without_updates_of

Fed = Callable[[Sequence[Rank]], dict[str, str]]
"""Gives the orders that feed the reference the data of one run of the candidate."""


@dataclass
class Comparison:
    runs: Runs
    placement: Placement
    ranks: list[Rank]
    drawn: set[str]
    """The variables that the sides have drawn differently."""
    mode: dict[str, Any]
    """The orders that all runs of both sides have."""
    purpose: str
    fed: Fed
    steady: Steady = field(default_factory=Steady)
    """The variables of which the candidate's run has not kept the updates."""

    def __post_init__(self) -> None:
        self._steps = min(len(each.steps) for each in self.ranks)
        self._orders = self.mode | {"steps": self._steps, "counts_skipped": True}
        self._fed = self.fed(self.ranks)
        self._given, self._rounds, self.notes = self._give([]), True, list[str]()
        purpose = f"{self.purpose}from the candidate's weights"
        self.base = self.reference(purpose, **without_updates_of(self.steady.reference))

    def reference(self, purpose: str, **orders: Any) -> Rank:
        survey = self.placement.wholes.survey
        bare = not any(each.roots for each in survey.steps.values())
        return self.runs.reference(
            purpose, **self._orders | self._fed | {"given": self._given, "bare": bare} | orders
        )

    def drop_steady_updates(self) -> Steady:
        if not self.runs.spares or self.base.header.world_size > 1:
            return Steady()
        steady = Steady.of(self.placement, self.base)
        for variables, run in ((steady.reference, self.base), (steady.candidate, self.ranks[0])):
            self.runs.forget(partial(is_last_result, set(variables), self._steps), run)
        return steady

    def in_mode(
        self, command: str, purpose: str, steady: Steady | None = None, **mode: Any
    ) -> "Comparison":
        """Both sides once more, altered alike."""
        steady = steady or Steady()
        orders = self._orders | mode | without_updates_of(steady.candidate)
        ranks = self.runs.candidate(command, purpose, **orders)
        for ours, theirs in zip(self.ranks, ranks, strict=True):
            if (ours.variables, ours.layers) != (theirs.variables, theirs.layers):
                raise Unfinished("error", f"The candidate, {purpose}, has other variables.")
        placement = self.placement.on(ranks)
        mode, purpose = self.mode | mode, f"{purpose}, "
        return replace(
            self, placement=placement, ranks=ranks, mode=mode, purpose=purpose, steady=steady
        )

    def judged(self, opening: Verdict, runs: References, maths: Verdict | None = None) -> Judged:
        """`opening` is the verdict on what came before the first step."""
        self.runs.progress("Judging")
        verdict = copy.deepcopy(opening)
        if runs.question == "maths":
            verdict.tolerance = Tolerance(eps_of("float32"))
        return judge_steps(verdict, self.placement, self.ranks, runs, maths, self.runs.metrics)

    def settled(
        self, judged: Judged, opening: Verdict, runs: References, maths: Verdict | None = None
    ) -> Judged:
        """A failure stands only once nudged runs, and a run on its side of any tie, allow it."""
        eps, steered_at, outputs = opening.tolerance.eps, 0, list[Any]()
        while (first := judged.verdict.first_failure()) and not opening.tolerance.fixed:
            if first.row.ratio is None:
                break
            wanted = _draws_wanted(runs, eps, first.row.ratio)
            if (more := self.draws(list(runs.draws), wanted, eps)) != list(runs.draws):
                runs = replace(runs, draws=more)
            elif ties.may_be_a_tie(judged.verdict) and first.row.step > steered_at:
                self._need_whole_outputs()
                steered_at, outputs = first.row.step, outputs + judged.outputs
                purpose = f"{self.purpose}on the candidate's side of any tie"
                steered = self.reference(purpose, given=self._give(outputs))
                places = frozenset((line.step, line.place) for line, _ in outputs)
                runs = replace(runs, steered=steered, steered_outputs=places)
            else:
                self._doubt_jumps(judged.verdict, runs.question)
                break
            judged = self.judged(opening, runs, maths)
        if steered_at and not judged.verdict.failed():
            judged.verdict.note(
                "The sides fell differently on a tie of ReLU, max or top-k. The reference was run "
                "again with each layer given what the candidate's had."
            )
        return judged

    def draws(self, earlier: list[Rank], total: int, eps: float) -> list[Rank]:
        """In 16 bits ties stay in, and one of two opposite nudges crosses each near one."""
        narrow = eps > constants.NARROW_EPS
        draws, signs = list(earlier), (1, -1) if narrow else (1,)
        while len(draws) < total * len(signs):
            number, sign = divmod(len(draws), len(signs))
            purpose = f"nudged ({len(draws) + 1} of {total * len(signs)})"
            nudge = {"nudge": signs[sign] * eps, "draw": number + 1, "rounds": self._rounds}
            infers = self.base.steps[1].infers
            unnudged = "" if narrow and not infers else str(self.base.path.parent)
            if unnudged and not infers:
                self._need_whole_outputs()
            try:
                draws.append(self.reference(purpose, unnudged=unnudged, **nudge))
            except Unfinished as error:
                if not self._rounds:
                    raise
                self._rounds = False
                self.notes.append(
                    "Results inside the reference could not be rounded at random, so the floors "
                    f"may miss such rounding. {error}"
                )
        return draws

    def look_behind_clipping(self, verdict: Verdict, candidate: str | Path) -> None:
        purpose, wholes = f"{self.purpose}with clipping out of play", self.placement.wholes
        shrunk = [each.shrunk for each in self.base.steps.values()]
        if not any(shrunk[1:]) or len(set(shrunk)) == 1:  # the first step tells of all
            damped = self.reference(purpose, steps=1, damping=constants.DAMPING)
            if not clipping.was_clipped(wholes, self.base, damped):
                return
        if isinstance(candidate, str) and verdict.tolerance.eps != eps_of("float16"):
            again = self.in_mode(candidate, purpose, damping=constants.DAMPING)
            clipping.compare_norms(verdict, again.placement, self.base, again.base)
            return
        problem = (
            "clipping is active, and hides any factor that all gradients share. Clip with "
            "torch.nn.utils.clip_grad_norm_ on both sides, or raise the limit until nothing clips"
        )
        verdict.fact(clipping.NORM, 1, problem, if_so="inconclusive")

    def _need_whole_outputs(self) -> None:
        if self.runs.sums:
            raise OnlySummed("sums don't show which side of a tie an entry is on")

    def _give(self, outputs: list[Any]) -> str:
        write_given(folder := self.runs.folder(), self.placement, self._steps, self.drawn, outputs)
        return str(folder)

    def _doubt_jumps(self, verdict: Verdict, question: Question) -> None:
        first, eps = verdict.first_failure(), verdict.tolerance.eps
        if question == "maths" or eps > constants.NARROW_EPS:
            return
        if first and first.row.check == "gradient" and ties.may_be_a_tie(verdict):
            nudges = (sign * constants.TIE_REACH * eps for sign in (1, -1))
            up, down = (self.reference("to look for ties", nudge=each, draw=1) for each in nudges)
            ties.doubt_jumps(verdict, self.placement.wholes, self.base, up, down)


def _draws_wanted(runs: References, eps: float, ratio: float) -> int:
    if runs.question == "maths":
        return 0
    near = runs.draws and ratio < constants.NEAR_LIMIT
    enough = runs.twin and eps > constants.NARROW_EPS
    return constants.DRAWS_IF_FEW if near and not enough else constants.DRAWS
