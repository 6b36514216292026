"""Gathers a step up to the optimizer for the judge: `data`, `forward`, `loss` and `gradient`."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from parity.core.keys import LOSS, Key
from parity.core.pieces import Joined, Value, join
from parity.judge import waivers
from parity.judge.floors import Floor
from parity.judge.step import Expected, Step
from parity.subjects.script.judging.deferred import gradient_of, reduced_unseen
from parity.subjects.script.judging.losses import Losses
from parity.subjects.script.judging.outputs import ROWS, OutputJudge
from parity.subjects.script.lines import Kind
from parity.subjects.script.matching.rows import Rows
from parity.subjects.script.matching.wholes import Whole


class PassJudge(OutputJudge):
    def judge(self, same_maths: Collection[Key] | None) -> None:
        """`same_maths` are the outputs that have passed in float64, if that has been judged."""
        verdict, step, lines = self._verdict, self._step, self._expectation.outputs
        expected = self._expectation.of_pass("gradient")
        self._reduced_later: set[Key] = set()
        guessed = self._gather_outputs(expected, same_maths)
        if self._reference.steps[step].skipped:
            for whole in self._expectation.weights:
                verdict.waive(waivers.SKIPPED_STEP, step, whole.key.gradient)
        else:
            self._gather_gradients(expected)
        self._data(self._rows)
        self._gather_loss(expected, max(1, self._total))
        places = set(self._reference.steps[step].unused)
        unused = {key for key, line in lines.items() if line.place in places}
        if self.splits_batch:  # a lone number is then of a rank's own rows, as an accuracy is
            unused -= {key for key in self._unseen if key in lines and not lines[key].shape}
        self._compare(Step(self._found, self._unseen, guessed, unused, loss_may_sum=True))
        for key in sorted(self._reduced_later):
            verdict.waive(waivers.REDUCED_LATER, step, key)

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
