"""Judges the passes without gradients that follow an update, and says what was not reached."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity.core.arrays import is_float
from parity.core.keys import Key
from parity.core.wording import count, listed
from parity.judge import waivers
from parity.judge.diagnosis import Cause
from parity.judge.step import Step
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.expected import References, ReferenceStep
from parity.subjects.script.judging.outputs import ROWS, OutputJudge
from parity.subjects.script.matching.outputs import Layers
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.readers import Reader
from parity.subjects.script.matching.rows import Row, inputs_by_pass
from parity.subjects.script.recording import Rank
from parity.subjects.script.sources import Epoch

_EVALUATED = replace(ROWS, name="the rows that are evaluated")
_FROM_AN_ENCODER = "their tokens don't tell which of another module's results they are given"
_ONLY_WITHOUT_GRADIENTS = (
    "Training agrees up to here, and this pass takes no gradients. Look for a branch on eval(), "
    "or for weights that are stale: an average, or ones that were gathered before the update."
)


def judge_evaluation(
    verdict: Verdict, placement: Placement, layers: Sequence[Layers], runs: References, step: int
) -> Iterator[str]:
    """Of those after this step. Yields what was left unjudged."""
    ours, theirs = (
        runs.base.evaluations.get(-step),
        [each.run.evaluations.get(-step) for each in layers],
    )
    seen = [each for each in theirs if each]
    if runs.base.header.world_size > 1:
        why = "the reference has several ranks" if seen else ""
    elif not (ours and seen):
        why = f"only the {'reference' if ours else 'candidate'} shows any" if ours or seen else ""
    elif any(each.is_cut_short for each in (ours, *seen)):
        why = "they are too many"
    elif ours.random:
        why = "the model draws random numbers in them"
    else:
        base = runs.base.evaluating()
        own = [rank.evaluating() for rank, each in zip(layers, theirs, strict=True) if each]
        eps = verdict.tolerance.eps
        expectation = ReferenceStep(placement.wholes, References(base, runs.question), -step, eps)
        why = _EvaluationJudge(verdict, placement, own, base, expectation, -step).judge()
    if why:
        yield f"Some passes without gradients were not judged, since {why}."


class _EvaluationJudge(OutputJudge):
    def judge(self) -> str:
        """Returns why some were not judged."""
        rows, lines = self._rows, self._expectation.outputs
        seen = rows.tokens.prompts_seen() if rows.tokens else rows.seen
        is_alike = rows.compared and not rows.foreign and self._other_inputs_agree()
        if not (seen and (rows.tokens or is_alike)):
            return "the sides give them other rows"
        if not (self._judge_rows(seen) and self._judge_mode()):
            return ""
        expected = self._expectation.of_evaluation()
        self._gather_outputs(expected, None)
        # What the training pass has shown to be a partial sum, or a shard, is one here too.
        waived = {
            (e.key.layer, e.key.part) for e in self._verdict.waived if e.key.check == "forward"
        }
        for key in list(self._theirs):
            is_whole_numbers = not is_float(np.asarray(self._trace[key]))
            if (key.layer, key.part) in waived or (is_whole_numbers and key not in self._floors):
                del self._theirs[key], self._ours[key]
        self._compare(Step(self._found))
        if self._verdict.failed():
            self._verdict.diagnosis.append(Cause(_ONLY_WITHOUT_GRADIENTS))
        passes = {lines[key].batch for key in self._theirs}
        if len(passes) < len(self._reference.steps[self._step].batches):
            return "their outputs are too large, are for other tokens, or have an unknown layout"
        return _FROM_AN_ENCODER * self._reference.steps[self._step].has_unmatched

    def _judge_mode(self) -> bool:
        """Dropout is off, so the outputs would not show it."""
        ours = self._reference.steps[self._step].dropout
        if ours == any(each.steps[self._step].dropout for each in self._ranks):
            return True
        problem = f"only the {'reference' if ours else 'candidate'} has any: look for eval()"
        self._verdict.fact(Key.named("forward", "dropout in evaluation"), -self._step, problem)
        return False

    def _judge_rows(self, seen: Mapping[Row, float]) -> bool:
        """Returns whether they pass."""
        verdict, step = self._verdict, -self._step
        total, lost = count(len(seen), "row"), [row for row, times in seen.items() if not times]
        if lost:
            problem = f"of the reference's {total}, no rank gets {_named(lost, seen)}"
            verdict.fact(_EVALUATED, step, problem)
            return False
        least = min(seen.values())
        more = [row for row, times in seen.items() if not np.isclose(times, least)]
        # Whole passes that come more often are ones that all ranks take, beside some that one does.
        usual = {batch for (batch, _), times in seen.items() if np.isclose(times, least)}
        if len(more) >= len(self._ranks):
            more = [row for row in more if row[0] in usual]
        said = f"of the reference's {total}, the ranks repeat {_named(more, seen)}"
        if more and verdict.expects("metric"):
            verdict.waive(waivers.REPEATED_ROWS, step, _EVALUATED, said)
        elif more and any(each.steps[self._step].drops_repeats for each in self._ranks):
            verdict.note(f"In evaluation, {said}. Its `gather_for_metrics` drops such repeats.")
        elif more:
            verdict.fact(_EVALUATED, step, said)
            verdict.diagnosis.append(
                "A metric then counts those twice. Deal the rows out with no padding; or, if the "
                "script drops repeats before it counts, show that with --metric."
            )
            return False
        verdict.fact(_EVALUATED, step)
        return True

    def _other_inputs_agree(self) -> bool:
        """Rows are matched by one input. Another, such as a class to sample, may still differ."""
        ours = inputs_by_pass(self._reference, self._step)
        for run in self._ranks:
            for batch, lines in inputs_by_pass(run, self._step).items():
                block = self._rows.blocks.get((run.rank, batch))
                if not (block and (row := block.rows[0])) or block.axis:
                    continue
                for line in (each for each in lines if each.shape[0] == len(block.rows)):
                    like = (
                        t
                        for t in ours[row[0]]
                        if (t.part, t.shape[1:]) == (line.part, line.shape[1:])
                    )
                    if (its := next(like, None)) and row[1] < its.shape[0]:
                        a, b = self._reference.read(its)[row[1]], run.read(line)[0]
                        if not np.allclose(np.asarray(a, float), np.asarray(b, float), 1e-2):
                            return False
        return True


def _named(rows: Sequence[Row], all_rows: Iterable[Row]) -> str:
    numbers = {row: number for number, row in enumerate(all_rows)}
    return f"row{'s' * (len(rows) > 1)} {listed([str(numbers[each]) for each in rows], 8)}"


def ends_an_epoch(run: Rank) -> bool:
    """With its last step; or with the next, if it fetches a batch ahead."""
    return any(len(each.batches) == each.length for each in _epochs(run)[-1:])


def not_reached(ranks: Sequence[Rank], has_gone_on: bool) -> Iterator[str]:
    """Of a torch script."""
    if not Reader(ranks[0]).is_known:
        return
    if not any(each.evaluations for each in ranks):
        advice = "If there is one after step N, --steps N+1 judges it." * (not has_gone_on)
        yield f"These steps reach no evaluation. {advice}".rstrip()
    if (epochs := _epochs(ranks[0])) and not any(each.ended for each in epochs):
        length, passes = epochs[0].length, max(1, len(ranks[0].steps[1].batches))
        advice = f"--steps {math.ceil(length / passes)} would." if length else ""
        yield f"These steps reach no epoch's end. {advice}".rstrip()


def _epochs(run: Rank) -> list[Epoch]:
    return [each for each in Reader(run).sources.epochs if each.trained]
