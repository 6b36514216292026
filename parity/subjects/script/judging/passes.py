"""Judges a step up to the optimizer: `data`, `forward`, `loss` and `gradient`.

A script does not say what its tensors mean. A layer's output may be a partial sum, and a loss may
be normalised later. So a mismatch before the gradients counts only if it has an effect on them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from parity.calibrate.expectation import Expected
from parity.core.keys import LOSS, Key
from parity.core.pieces import Joined, join, stored_joins
from parity.core.wording import listed
from parity.judge.floors import Floor
from parity.judge.verdict import Verdict
from parity.loop.partials import partial_sums
from parity.subjects.script.judging.deferred import gradient_of, reduced_unseen
from parity.subjects.script.judging.expected import Expectation
from parity.subjects.script.judging.losses import nearest_reading
from parity.subjects.script.lines import Kind, Tensor
from parity.subjects.script.matching.outputs import Layers, Outputs
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.rows import match_rows
from parity.subjects.script.matching.wholes import Whole
from parity.subjects.script.recording import Rank

ROWS = Key("data", "the rows that enter the model", "", "input")
_UNPLACED = "the ranks have no such layer, or hold its output in a layout that is unknown"
_HARMLESS = "it differs, as a partial sum would, and what is computed from it is right"


class PassJudge:
    def __init__(
        self,
        verdict: Verdict,
        placement: Placement,
        layers: Sequence[Layers],
        reference: Rank,
        expectation: Expectation,
        step: int,
    ) -> None:
        self._verdict, self._placement, self._layers = verdict, placement, layers
        self._reference, self._expectation, self._step = reference, expectation, step
        self._ranks = [each.run for each in layers]
        self.agreeing: list[tuple[Tensor, np.ndarray]] = []
        """The candidate's layer outputs, as far as they have passed."""
        self.splits_batch = True
        """False if every rank is known to get all rows."""
        self.clipping_hides = False
        """A factor that is common to all gradients may not have shown."""

    def judge(self) -> None:
        verdict, step = self._verdict, self._step
        expected = self._expectation.of_pass("gradient")
        skipped = self._reference.steps[step].skipped
        right = skipped or self._gradients(expected)
        rows = match_rows(self._reference, self._ranks, step, verdict.mesh)
        total = sum(shape[0] for shape in rows.shapes.values())
        self.splits_batch = not rows.compared or any(
            len(each.rows) < total or each.columns or each.axis for each in rows.blocks.values()
        )
        if rows.problem and right and rows.excusable and not skipped:
            verdict.note(f"The data differs ({rows.problem}), but the gradients are right.")
        elif rows.compared:
            verdict.fact(ROWS, step, rows.problem)
        else:
            verdict.note(
                f"Left out the data of step {step}: the sides give no module inputs of one kind."
            )
        loss_right = self._loss(expected, right)
        self._forward(
            expected, Outputs(self._reference, self._layers, rows, step), right, loss_right
        )

    def _gradients(self, expected: Expected) -> bool:
        """Where clipping clips and both sides can be seen before it, it is part of the update."""
        weights = [each for each in self._expectation.weights if each in self._placement.placed]
        for whole in [each for each in weights if self._is_in_no_optimizer(each, expected)]:
            self._verdict.fact(whole.key, self._step, "it has a gradient, but no optimizer has it")
            weights.remove(whole)
        with_one = [each for each in weights if expected.trace[each.key.gradient] is not None]
        split = self._expectation.clipped and all(
            self._reference.find("unclipped", self._step, whole.variables[0])
            and all(
                shard.run.find("unclipped", self._step, shard.variable.id)
                for shard, _ in self._placement.parts[whole.name]
                if shard.run.find("gradient", self._step, shard.variable.id)
            )
            for whole in with_one
        )
        self.clipping_hides = not split and self._reference.steps[self._step].shrunk is not False
        before = len(self._verdict.rows)
        kind: Kind = "unclipped" if split else "gradient"
        first = self._expectation.of_pass(kind) if split else expected
        for whole in with_one if split else weights:
            found = (
                self._placement.joined(whole, kind, self._step)
                if split
                else self._gradient(whole, first)
            )
            self._compare(whole.key.gradient, whole.key.gradient, first, found)
        rows = self._verdict.rows[before:]
        for whole in weights if split else ():
            shown = replace(whole.key.under("update", "clipped gradient"), role="named")
            found = self._gradient(whole, expected)
            self._compare(whole.key.gradient, shown, expected, found)
        statuses = {row.status for row in rows}
        return "pass" in statuses and "fail" not in statuses

    def _is_in_no_optimizer(self, whole: Whole, expected: Expected) -> bool:
        shards = [shard for shard, _ in self._placement.parts[whole.name]]
        forgotten = any(each.reached for each in shards) and not any(s.stepped for s in shards)
        return forgotten and expected.trace[whole.key.gradient] is not None

    def _gradient(self, whole: Whole, expected: Expected) -> Joined:
        key, found = whole.key.gradient, gradient_of(self._placement, whole, self._step)
        value, floor = expected.trace[key], expected.floors.get(key, Floor())
        if len(found.copies) < 2 or self._verdict.passes(key, value, found, floor):
            return found
        reduced = reduced_unseen(self._placement, whole, self._step, found, value)
        if reduced is None or not self._verdict.passes(key, value, reduced, floor):
            return found
        self._verdict.note("The optimizer reduces gradients itself: their sum or mean is judged.")
        return reduced

    def _compare(self, key: Key, shown: Key, expected: Expected, found: Joined) -> None:
        value = expected.trace[key]
        if value is not None:
            found = found.mapped(lambda each: np.asarray(each, value.dtype))
        floors = {shown: expected.floors.get(key, Floor())}
        self._verdict.compare(self._step, {shown: value}, {shown: found}, floors)

    def _loss(self, expected: Expected, right: bool) -> bool:
        if (loss := expected.trace[LOSS]) is None:
            return False
        found = nearest_reading(loss, self._reference, self._ranks, self._step)
        if found is None:
            self._verdict.note("Left out the loss: no rank calls backward on a lone number.")
            return False
        passes = self._verdict.passes(LOSS, loss, join(found), expected.floors[LOSS])
        if right and not passes:
            self._verdict.note(
                "Left out the loss: the reference's is neither the sum nor the mean of those that "
                "the ranks differentiate, but the gradients are right."
            )
        else:
            self._compare(LOSS, LOSS, expected, join(found))
        return passes

    def _forward(self, expected: Expected, outputs: Outputs, right: bool, loss_right: bool) -> None:
        lines, guessed = self._expectation.outputs, set()

        def placed() -> Iterator[tuple[Key, Joined]]:
            for key, line in lines.items():
                value = expected.trace.get(key)
                if value is not None and (found := outputs.like(line, value)):
                    guessed.update([key] * found.guessed)
                    yield key, found.joined

        found = stored_joins(placed())
        passes = {
            key: self._verdict.passes(
                key, expected.trace[key], each, expected.floors.get(key, Floor())
            )
            for key, each in found.items()
        }
        reasons = {key: _UNPLACED for key in lines if key not in found}
        reasons |= partial_sums(lines, found, passes.__getitem__)
        reasons |= dict.fromkeys(_harmless(found, passes, guessed, right, loss_right), _HARMLESS)
        for reason in dict.fromkeys(reasons.values()):
            names = sorted(
                {key.name.partition(" (")[0] for key, r in reasons.items() if r == reason}
            )
            self._verdict.note(f"Left out {listed(names)}: {reason}.")
        so_far = True
        for key in (each for each in lines if each not in reasons):
            self._compare(key, key, expected, found[key])
            if (so_far := so_far and passes[key]) and (first := found[key].first) is not None:
                self.agreeing.append((lines[key], first))


def _harmless(
    found: Mapping[Key, Joined],
    passes: Mapping[Key, bool],
    guessed: set[Key],
    gradients_right: bool,
    loss_right: bool,
) -> Iterator[Key]:
    outputs = [key for key in found if key.is_models_output and key not in guessed]
    ends_right = all(passes[key] for key in outputs) if outputs else loss_right
    for key in (each for each in found if not passes[each]):
        if key in outputs and len(found[key].copies) == 1:
            continue  # what the model returns is never a step on the way to something else
        if gradients_right or (ends_right and (loss_right or outputs) and key not in outputs):
            yield key
