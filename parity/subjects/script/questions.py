"""Asks the two questions of a script: is it the same maths, and is it as precise?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.core.arrays import eps_of
from parity.core.errors import CaseError
from parity.core.wording import listed
from parity.judge import constants
from parity.judge.summary import first_failure
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.subjects.script import sparing
from parity.subjects.script.comparison import Comparison
from parity.subjects.script.judging import repeats
from parity.subjects.script.judging.expected import Question, References, dtype_of_run
from parity.subjects.script.judging.precision import add_precision, made_by_widening, narrower_casts
from parity.subjects.script.judging.steps import Judged
from parity.subjects.script.recording import Rank
from parity.subjects.script.request import Script
from parity.subjects.script.running.outcome import Unfinished
from parity.subjects.script.sparing import Steady

_IN_FLOAT64 = "The maths is judged in float64, and `precision` on both sides as they are written."
_ONLY_IN_16_BITS = (
    "The stated sensitivity is that of float64. Code that runs only in 16 bits, or only compiled, "
    "is judged by `precision` alone, which may miss an error of several per cent."
)


class Questions:
    def __init__(
        self, script: Script, opening: Verdict, facts: dict[str, Any], notes: list[str]
    ) -> None:
        """`opening` is the verdict on what comes before the first step. The job's `facts` and
        `notes` are added to."""
        self._script, self._opening, self._facts, self._notes = script, opening, facts, notes
        self.dtypes = {"reference": "float64", "candidate": "float64"}
        """The narrowest that each side has been seen to compute in."""
        self.is_bit_for_bit = False
        """All that was compared as it is written, with no weight given for being drawn."""

    def learn_from(self, reference: Rank, ranks: Sequence[Rank] = ()) -> None:
        """Runs without a compiler show the types that compiled code hides."""
        for side, runs in (("reference", [reference]), ("candidate", ranks)):
            self.dtypes[side] = max([self.dtypes[side], *map(dtype_of_run, runs)], key=eps_of)
        script = self._script
        dtype = max(self.dtypes["reference"], script.stated_dtype or "float64", key=eps_of)
        self._opening.tolerance = Tolerance(eps_of(dtype), script.atol, script.rtol)
        self._facts["dtype"] = f"mixed_{dtype}" if "16" in dtype else dtype

    def ask(self, written: Comparison) -> Judged:
        steady, wide = written.drop_steady_updates(), self._in_float64(written)
        twin = wide if wide and self._is_the_same_run(written.base, wide) else None
        judged = self._two_questions(written, twin, steady) if wide else None
        judged = judged or self._as_written(written, twin)
        self._notes += written.notes
        rows = [each.row for each in judged.verdict.compared]
        is_all_seen = not (judged.verdict.waived or written.drawn)
        self.is_bit_for_bit = is_all_seen and {row.max_abs for row in rows} == {0.0}
        return judged

    def _in_float64(self, written: Comparison) -> Rank | None:
        """The reference, from the weights that the candidate has as it is written."""
        tolerance = self._opening.tolerance
        if tolerance.fixed or tolerance.eps == eps_of("float64"):
            return None
        if self._script.dtype == "int8":
            self._not_widened("Quantised weights are meant to give other maths.")
            return None
        if written.base.steps[1].uncompiled:
            self._not_widened("Keras scripts have no such mode.")
            return None
        try:
            wide = written.reference("in float64", float64=True, **sparing.AFTER_THE_PASS)
            self.learn_from(wide)
        except Unfinished as error:
            self._not_widened(f"In float64: {error}")
            return None
        return wide

    def _is_the_same_run(self, base: Rank, wide: Rank) -> bool:
        """Noise that is drawn in 16 bits, for one, is other noise in float64."""
        eps = self._opening.tolerance.eps
        return not (repeats.data_apart(base, wide) or repeats.loss_apart(base, [wide], eps))

    def _two_questions(
        self, written: Comparison, twin: Rank | None, steady: Steady
    ) -> Judged | None:
        """None if the candidate can't be widened."""
        opening, command = self._opening, self._script.candidate
        if isinstance(command, Path):
            self._not_widened("A recording can't be run again.")
            return None
        if written.ranks[0].steps[1].uncompiled and written.ranks[0].header.backend != "torch":
            self._not_widened("Keras on jax or TensorFlow has no such mode.")
            return None
        asked_early = self._of_precision(written, twin, casts=()), opening.tolerance
        early = self._to_make_room(written, asked_early[0])
        try:
            wide = written.in_mode(command, "in float64", steady, float64=True)
            self.learn_from(wide.base, wide.ranks)
            exact = References(wide.base, "maths")
            maths = wide.settled(wide.judged(opening, exact), opening, exact)
        except (Unfinished, CaseError) as error:
            self._not_widened(f"In float64: {error}")
            return None
        if casts := narrower_casts(wide.base, wide.ranks, opening.tolerance.eps):
            self._notes.append(
                f"The candidate casts to {listed(casts)}, and the reference does not."
            )
        runs = self._of_precision(written, twin, casts)
        judged = early if asked_early == (runs, opening.tolerance) else None
        judged = judged or written.judged(opening, runs, maths.verdict)
        if row := made_by_widening(maths.verdict, judged.verdict):
            self._not_widened(
                f"In float64 the sides part at {row.name}, and as written they don't."
            )
            return None
        self._notes.append(_IN_FLOAT64)
        if opening.tolerance.eps > constants.NARROW_EPS:
            self._notes.append(_ONLY_IN_16_BITS)
        maths.verdict.expect("precision")
        if maths.clipping_hides and not maths.verdict.failed():
            wide.look_behind_clipping(maths.verdict, command)
        if (first := maths.verdict.first_failure()) and first.row.ratio is not None:
            maths.verdict.diagnosis.append(
                "The gap is there in float64: it is a bug, not rounding."
            )
        if not maths.verdict.failed():
            judged = written.settled(judged, opening, runs, maths.verdict)
            add_precision(maths.verdict, judged.verdict, runs.room)
        return maths

    def _of_precision(
        self, written: Comparison, twin: Rank | None, casts: Sequence[str]
    ) -> References:
        runs = self._references(written, "precision", twin)
        if casts or self._opening.tolerance.eps > constants.NARROW_EPS:
            return runs
        return replace(runs, room=constants.WORSE_FORMULA / constants.K)

    def _to_make_room(self, written: Comparison, runs: References) -> Judged | None:
        """A large model's precision is judged first. If that passes, its tensors can go."""
        if not (written.runs.spares and sparing.is_large(written.base, "gradient")):
            return None
        judged = written.judged(self._opening, runs)
        if first_failure(judged.verdict.rows):
            return None
        written.runs.forget(sparing.is_past_the_start)
        return judged

    def _as_written(self, written: Comparison, twin: Rank | None) -> Judged:
        """Without a twin, only nudged runs tell how much the reference rounds."""
        opening, runs = self._opening, self._references(written, "both", twin)
        if not (twin or opening.tolerance.fixed):
            first = written.draws([], 1, eps := opening.tolerance.eps)
            self.learn_from(first[0])
            kept = first if opening.tolerance.eps == eps else []  # or it was nudged by too little
            runs = replace(runs, draws=written.draws(kept, constants.DRAWS, opening.tolerance.eps))
            repeats.refuse(repeats.loss_apart(written.base, runs.draws, opening.tolerance.eps))
        judged = written.settled(written.judged(opening, runs), opening, runs)
        if judged.clipping_hides and not judged.verdict.failed():
            written.look_behind_clipping(judged.verdict, self._script.candidate)
        return judged

    def _references(self, written: Comparison, question: Question, twin: Rank | None) -> References:
        eps = self._opening.tolerance.eps
        stated = eps if eps > eps_of(self.dtypes["reference"]) else 0.0
        return References(written.base, question, twin, stated_eps=stated)

    def _not_widened(self, reason: str) -> None:
        self._notes.append(
            f"It is judged only as it is written, where rounding may hide a small fault. {reason}"
        )
