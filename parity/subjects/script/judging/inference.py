"""Judges the passes of a script that has no optimizer: `data`, `forward` and `outputs`."""

from collections.abc import Collection
from dataclasses import replace

from parity.core.keys import Key
from parity.core.wording import count
from parity.judge.constants import MOST_INFERENCES, NARROW_EPS
from parity.judge.step import Step
from parity.subjects.script.judging.outputs import ROWS, OutputJudge
from parity.subjects.script.matching.tokens import Tokens

ALL_OUTPUTS = Key.named("outputs", "all that the model returns")
_CHOSEN = replace(ROWS, name="the tokens that are generated")


class InferenceJudge(OutputJudge):
    def judge(self, same_maths: Collection[Key] | None) -> None:
        """`same_maths` are the outputs that have passed in float64, if that has been judged."""
        verdict, lines, tokens = self._verdict, self._expectation.outputs, self._rows.tokens
        guessed = self._gather_outputs(self._expectation.of_pass("gradient"), same_maths)
        self._is_cut_short = any(each.steps[1].is_cut_short for each in self._ranks)
        if self._is_cut_short or self._reference.steps[1].is_cut_short:
            verdict.note(f"Only the first {MOST_INFERENCES} passes of a run are judged.")
        if self._reference.steps[1].has_unmatched:
            verdict.note(
                "Of a decoder that is given an encoder's result, only its first pass is judged."
            )
        if tokens:
            self._leave_out_other_tokens(tokens)
            verdict.fact(ROWS, 1, tokens.problem if tokens.lost and not self._is_cut_short else "")
        elif self._rows.compared:
            self._judge_rows()
        else:
            problem = "the sides give no module inputs of one kind, so their rows can't be lined up"
            verdict.fact(ROWS, 1, problem, if_so="inconclusive")
        # A lone number is of a rank's own rows, and a cache is of no one token.
        ends = {key for key in lines if key.is_models_output}
        for key in (each for each in self._unseen if each in ends.copy()):
            if tokens:
                is_excused = tokens.reference.of_output(lines[key], lines[key].shape) is None
            else:
                is_excused = self.splits_batch and not lines[key].shape
            ends -= {key} if is_excused else set()
        self._compare(Step(self._found, self._unseen, guessed, unused=ends))
        found = [each.row.status for each in verdict.compared if each.key.is_models_output]
        if found and set(found) == {"pass"} and not ends & self._unseen.keys():
            verdict.fact(ALL_OUTPUTS, 1)
        if tokens:
            self._judge_choices(tokens)

    def _judge_rows(self) -> None:
        """A warm-up adds rows, and each rank may take all of them."""
        rows = self._rows
        is_lacking = not (any if self._is_cut_short else all)(rows.seen.values())
        lacking = {batch for (batch, _), times in rows.seen.items() if not times}
        for key in [k for k in self._unseen if self._expectation.outputs[k].batch in lacking]:
            del self._unseen[key]
        self._verdict.fact(ROWS, 1, rows.problem if is_lacking else "")
        if rows.problem and not is_lacking:
            self._verdict.note(f"Of the model's inputs, {rows.problem}.")

    def _leave_out_other_tokens(self, tokens: Tokens) -> None:
        """Those passes of the reference for whose tokens the candidate returns nothing."""
        lines = self._expectation.outputs
        seen = {(lines[key].of, lines[key].part) for key in self._theirs}
        for key in [each for each in self._unseen if (lines[each].of, lines[each].part) in seen]:
            del self._unseen[key]
        ends = ((t.of, t.part) for key, t in lines.items() if key.is_models_output)
        compared = max(len(tokens.compared.get(each, ())) for each in ends)
        if compared < (total := tokens.reference.count):
            self._verdict.note(
                f"Both sides return something for {compared} of the reference's "
                f"{count(total, 'token')}. The others were not compared."
            )

    def _judge_choices(self, tokens: Tokens) -> None:
        if not tokens.parted or self._verdict.failed():
            return
        said = f"the sides choose other ones in {count(len(tokens.parted), 'document')}"
        if self._verdict.tolerance.eps > NARROW_EPS:
            self._verdict.note(f"Of {_CHOSEN.name}, {said}. They were compared up to there.")
        else:
            problem = (
                f"{said}, although the model's outputs agree up to there. Decode greedily, or "
                "sample with the same seed and batch on both sides"
            )
            self._verdict.fact(_CHOSEN, 1, problem, if_so="inconclusive")
