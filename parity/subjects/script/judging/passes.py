"""Gathers a step up to the optimizer for the judge: `data`, `forward`, `loss` and `gradient`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from parity.core.arrays import is_float
from parity.core.keys import LOSS, Key
from parity.core.pieces import Joined, Value, join, stored_joins
from parity.core.spill import OnDemand
from parity.judge import waivers
from parity.judge.floors import Floor
from parity.judge.step import Expected, Step, judge_step
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.deferred import gradient_of, reduced_unseen
from parity.subjects.script.judging.expected import Makers, ReferenceStep
from parity.subjects.script.judging.losses import Losses
from parity.subjects.script.lines import Kind, Tensor
from parity.subjects.script.matching.names import is_under
from parity.subjects.script.matching.outputs import Layers, Outputs
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.rows import Rows, match_rows
from parity.subjects.script.matching.wholes import Whole
from parity.subjects.script.recording import Rank

ROWS = Key("data", "the rows that enter the model", "", "input")


class PassJudge:
    def __init__(
        self,
        verdict: Verdict,
        placement: Placement,
        layers: Sequence[Layers],
        reference: Rank,
        expectation: ReferenceStep,
        step: int,
    ) -> None:
        self._verdict, self._placement, self._layers = verdict, placement, layers
        self._reference, self._expectation, self._step = reference, expectation, step
        self._ranks = [each.run for each in layers]
        self._ours: Makers = {}
        self._theirs: dict[Key, Callable[[], Value]] = {}
        self._trace, self._found = OnDemand(self._ours), OnDemand(self._theirs)
        self._floors: dict[Key, Floor] = {}
        self._reduced_later: set[Key] = set()
        self._unseen: dict[Key, str] = {}
        self.outputs: list[tuple[Tensor, np.ndarray]] = []
        """The candidate's layer outputs that were compared, each with the reference's line."""
        self.splits_batch = True
        """False if every rank is known to get all rows."""
        self.clipping_hides = False
        """A factor that is common to all gradients may not have shown."""

    def judge(self, same_maths: Collection[Key] | None) -> None:
        """`same_maths` are the outputs that have passed in float64, if that has been judged."""
        verdict, step, lines = self._verdict, self._step, self._expectation.outputs
        expected = self._expectation.of_pass("gradient")
        rows = match_rows(self._reference, self._ranks, step, verdict.mesh)
        total = sum(shape[0] for shape in rows.shapes.values())
        self.splits_batch = not rows.compared or any(
            len(each.rows) < total or each.columns or each.axis for each in rows.blocks.values()
        )
        guessed = self._gather_outputs(expected, rows, same_maths)
        if self._reference.steps[step].skipped:
            for whole in self._expectation.weights:
                verdict.waive(waivers.SKIPPED_STEP, step, whole.key.gradient)
        else:
            self._gather_gradients(expected)
        self._data(rows)
        self._gather_loss(expected, max(1, total))
        places = set(self._reference.steps[step].unused)
        unused = {key for key, line in lines.items() if line.place in places}
        if self.splits_batch:  # a lone number is then of a rank's own rows, as an accuracy is
            unused -= {key for key in self._unseen if key in lines and not lines[key].shape}
        did = Step(self._found, self._unseen, guessed, unused, loss_may_sum=True)
        compared = judge_step(verdict, step, Expected(self._trace, self._floors), did)
        for key in sorted(self._reduced_later):
            verdict.waive(waivers.REDUCED_LATER, step, key)
        for key in (each for each in compared if each in lines):
            if len((found := join(compared[key])).copies) == 1 and not found.problem:
                self.outputs.append((lines[key], found.copies[0]))

    def _gather_outputs(
        self, expected: Expected, rows: Rows, same_maths: Collection[Key] | None
    ) -> set[Key]:
        """Returns those that may mean something else. A script does not say what its layers do."""
        outputs, guessed = Outputs(self._reference, self._layers, rows, self._step), set()
        # A dropout that is off changes nothing, so only its own output shows where it stands.
        applied = [each.layers for each in self._reference.steps[self._step].dropouts or ()]
        names = self._placement.wholes.names.layers
        dropouts = {
            layers[-1]
            for layers in filter(None, applied)
            if not any(is_under(name, names.get(layers[-1], "")) for name in names.values())
        }

        def placed() -> Iterator[tuple[Key, Joined]]:
            for key, line in self._expectation.outputs.items():
                value = expected.trace.get(key)
                if same_maths is not None and (
                    key not in same_maths or value is None or not is_float(value)
                ):
                    continue
                if value is None or not (found := outputs.like(line, value)):
                    self._unseen[key] = ""
                    continue
                is_open = same_maths is None and not self._expectation.is_steered(line)
                if is_open and (found.guessed or (key.role == "layer" and line.of not in dropouts)):
                    guessed.add(key)
                self._expect(key, key, expected)
                yield key, found.joined

        joins = stored_joins(placed())
        self._theirs |= {key: partial(joins.__getitem__, key) for key in joins}
        return guessed

    def _gather_gradients(self, expected: Expected) -> None:
        """Where clipping clips and both sides can be seen before it, it is part of the update."""
        weights = [each for each in self._expectation.weights if each in self._placement.placed]
        for whole in [each for each in weights if self._is_in_no_optimizer(each)]:
            self._verdict.fact(whole.key, self._step, "it has a gradient, but no optimizer has it")
            weights.remove(whole)
        with_one = [each for each in weights if self._has_a_gradient(each)]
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
        unclipped = self._expectation.of_pass("unclipped") if split else expected
        for whole in with_one if split else ():
            found = partial(self._placement.joined, whole, "unclipped", self._step)
            self._expect(key := whole.key.gradient, key, unclipped)
            self._theirs[key] = partial(self._in_our_dtype, whole, "unclipped", found)
        for whole in weights:
            clipped = replace(whole.key.under("update", "clipped gradient"), role="named")
            self._expect(key := whole.key.gradient, shown := clipped if split else key, expected)
            found = partial(self._gradient, whole, expected)
            self._theirs[shown] = partial(self._in_our_dtype, whole, "gradient", found)

    def _in_our_dtype(self, whole: Whole, kind: Kind, found: Callable[[], Joined]) -> Joined:
        """The reference's, since `precision` judges the difference."""
        line = whole.line(self._reference, kind, self._step)
        return found().mapped(partial(np.asarray, dtype=line.dtype)) if line else found()

    def _has_a_gradient(self, whole: Whole) -> bool:
        return whole.line(self._reference, "gradient", self._step) is not None

    def _is_in_no_optimizer(self, whole: Whole) -> bool:
        shards = [shard for shard, _ in self._placement.parts[whole.name]]
        forgotten = any(each.reached for each in shards) and not any(s.stepped for s in shards)
        return forgotten and self._has_a_gradient(whole)

    def _gradient(self, whole: Whole, expected: Expected) -> Joined:
        key, found = whole.key.gradient, gradient_of(self._placement, whole, self._step)
        if len(found.copies) < 2:
            return found
        value, floor = expected.trace[key], expected.floors.get(key, Floor())
        if self._verdict.passes(key, value, found, floor):
            return found
        reduced = reduced_unseen(self._placement, whole, self._step, found, value)
        if reduced is None or not self._verdict.passes(key, value, reduced, floor):
            return found
        self._reduced_later.add(key)
        return reduced

    def _expect(self, key: Key, shown: Key, expected: Expected) -> None:
        self._ours[shown] = partial(expected.trace.__getitem__, key)
        self._floors[shown] = expected.floors.get(key, Floor())

    def _passes(self, key: Key, found: Value) -> bool:
        return self._verdict.passes(key, self._trace[key], join(found), self._floors[key])

    def _gradients_are_right(self) -> bool:
        keys = [k for k in self._trace if k.check == "gradient" and self._trace[k] is not None]
        return bool(keys) and all(self._passes(key, self._found[key]) for key in keys)

    def _data(self, rows: Rows) -> None:
        if not rows.compared:
            self._verdict.waive(waivers.UNSEEN_DATA, self._step, ROWS)
        elif rows.problem and rows.excusable and self._gradients_are_right():
            reason = f"{waivers.OTHER_ENCODING.reason} ({rows.problem})"
            self._verdict.waive(waivers.OTHER_ENCODING, self._step, ROWS, reason)
        else:
            self._verdict.fact(ROWS, self._step, rows.problem)

    def _gather_loss(self, expected: Expected, rows: int) -> None:
        loss, losses = expected.trace[LOSS], Losses(self._ranks, self._step)
        if loss is None or not losses.terms:
            self._unseen[LOSS] = ""
            return
        self._expect(LOSS, LOSS, expected)
        plain = losses.plain(loss)
        self._theirs[LOSS] = lambda: plain
        if self._passes(LOSS, plain):
            return
        found = losses.over_copies(loss, passes := len(self._reference.tensors("loss", self._step)))
        right = self._reference.steps[self._step].skipped or self._gradients_are_right()
        if right:
            found = losses.over_ranks(loss, passes, self._reference.header.world_size)
        steps = [each.steps[self._step] for each in (self._reference, *self._ranks)]
        rescales = any(each.rescaled is not False for each in steps)
        if right and rescales and not self._passes(LOSS, found):
            found = losses.over_a_count(loss, rows)
        if self._passes(LOSS, found):
            self._theirs[LOSS] = lambda: found
            self._verdict.waive(waivers.LOSS_DIVISOR, self._step, LOSS)
        elif right and rescales and losses.may_be_weighted(loss):
            del self._theirs[LOSS], self._ours[LOSS]
            problem = (
                "it is neither the sum nor the mean of the ranks' losses, yet the gradients are "
                "right. If those are weighted after backward, weight the losses instead"
            )
            self._verdict.fact(LOSS, self._step, problem, if_so="inconclusive")
        elif not right:
            self._theirs[LOSS] = lambda: found
