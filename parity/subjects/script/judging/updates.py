"""Judges the optimizer's part of a step: `update`, `state` and `replicas`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from parity.calibrate.updates import change
from parity.core.arrays import eps_of, identical, is_float
from parity.core.keys import Key
from parity.core.pieces import Joined, Piece, join
from parity.core.records import TensorResult
from parity.judge import waivers
from parity.judge.constants import NARROW_EPS, SAME_SETTING, SAME_WEIGHTS
from parity.judge.floors import Floor, distance
from parity.judge.step import Expected, Step, judge_step
from parity.judge.verdict import Verdict
from parity.subjects.script.judging.expected import ReferenceStep
from parity.subjects.script.lines import BY_HAND
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.same_bits import as_one_line, has_same_optimizer, same_steps
from parity.subjects.script.matching.wholes import Whole
from parity.subjects.script.recording import Rank

_IN_TORCH = {"learning_rate": "lr", "beta_1": "betas[0]", "beta_2": "betas[1]", "epsilon": "eps"}
"""Keras' settings, under torch's names."""
_OTHER_ADAM = (
    "Keras' Adam adds its epsilon before the bias correction, and torch's after it, so they part "
    "where a gradient is small. To rule that out, give both an epsilon of 1e-30."
)


class UpdateJudge:
    def __init__(self, verdict: Verdict, placement: Placement, reference: Rank, step: int) -> None:
        self._verdict, self._placement, self._step = verdict, placement, step
        self._reference = reference

    def judge(self, expectation: ReferenceStep, is_last: bool) -> None:
        verdict, step = self._verdict, self._step
        wholes = [
            each
            for each in self._placement.placed
            if each.trained or expectation.moved(each) or self._moved(each)
        ]
        first, has_later_steps = len(verdict.rows), len(self._reference.steps) > 1
        ranks = list(dict.fromkeys(each.run for each in self._placement.cuts))
        expected = expectation.of_step(wholes, ranks, besides=set(self._pass_by_name(wholes)))
        by_name = {each.name: each for each in wholes}
        for key, value in expected.trace.items():
            whole = by_name[key.weight or key.name]
            if value is None:
                continue
            alone = Expected({key: value}, expected.floors)
            if key.role == "slot":
                found = self._placement.slot(whole, step, key.part, value.shape)
                if found is None or (found.problem and value.shape != whole.shape):
                    judge_step(verdict, step, alone, Step({}, {key: ""}, (), (), has_later_steps))
                    continue
            else:
                before = self._placement.joined(whole, "value", step).first
                found = self._placement.joined(whole, "value", step + 1)
                found = found.mapped(partial(change, {} if before is None else {key: before}, key))
            found = found.mapped(partial(np.asarray, dtype=value.dtype))
            judge_step(verdict, step, alone, Step({key: found}))
            if key.role == "weight" and not is_last:
                self._compare_copies(whole)
        self._compare_settings(wholes, verdict.rows[first:])
        failed = (row for row in verdict.rows[first:] if row.status == "fail")
        if any(row.check == "update" for row in failed) and self._has_both_adams(ranks[0]):
            verdict.diagnosis.append(_OTHER_ADAM)

    def _has_both_adams(self, run: Rank) -> bool:
        steps = [each.steps[self._step] for each in (self._reference, run)]
        are_adams = all({"Adam", "AdamW"} & set(each.optimizers.values()) for each in steps)
        return are_adams and steps[0].uncompiled != steps[1].uncompiled

    def _pass_by_name(self, wholes: Sequence[Whole]) -> Iterator[Key]:
        for whole in wholes:
            cuts = [cut for _, cut in self._placement.parts[whole.name]]
            same = same_steps(self._placement, whole, self._reference, self._step)
            for name in filter(same.__getitem__, same):
                key = whole.key.slot(name) if name else whole.key
                self._verdict.same_bits(key, self._step, whole.shape, len(set(cuts)) < len(cuts))
                yield key

    def _moved(self, whole: Whole) -> bool:
        lines = [as_one_line(self._placement, whole, "value", self._step + n) for n in (0, 1)]
        if lines[0] and lines[1]:
            return lines[0].content != lines[1].content
        before, after = (self._placement.joined(whole, "value", self._step + n) for n in (0, 1))
        return any(not identical(a, b) for a in before.copies[:1] for b in after.copies)

    def _compare_copies(self, whole: Whole) -> None:
        """Those that a rank computes with and does not step, as under ZeRO-1."""
        owned = self._placement.joined(whole, "value", self._step + 1).first
        by_hand = [  # the rank that updates it may send it to the others
            (shard, cut)
            for shard, cut in self._placement.parts[whole.name]
            if shard.run.steps[self._step].optimizers.get(shard.variable.id) == BY_HAND
        ]
        pieces, copies = [], self._placement.copies[whole.name]
        for shard, cut in [*by_hand[:1], *copies]:
            value = shard.run.get("value", self._step + 1, shard.variable.id)
            if owned is not None and shard.reached and cut.index is None and value is not None:
                pieces.append(Piece(shard.run.rank, cut.take(value, whole.shape)))
        if len(pieces) > 1:
            found = join(pieces)
            self._verdict.compare_copies(whole.key, self._step, found, own_rounding(found))

    def _compare_settings(self, wholes: list[Whole], rows: list[TensorResult]) -> None:
        """We can't choose a script's rate, and a small one is lost in the rounding of the weights.

        So the settings are compared too. Where they, the gradients and the new weights are the
        same, such an update has nothing left to hide.
        """
        verdict, trained = self._verdict, [each for each in wholes if each.trained]
        apart = {
            each.name: next(settings_apart(self._placement, each, self._reference, self._step), "")
            for each in trained
        }
        updates = {row.name: row for row in rows if row.check == "update"}
        for whole in (each for each in trained if apart[each.name]):
            row = updates.get(whole.name)
            if row and row.status == "fail":
                row.note = "; ".join(filter(None, [row.note, apart[whole.name]]))
            else:
                verdict.fact(whole.key, self._step, apart[whole.name])
        seen = any(row.status == "pass" and row.sensitivity for row in updates.values())
        blind = [
            each
            for each in trained
            if each.name in updates and updates[each.name].status == "inconclusive"
            if not apart[each.name]
            and (seen or has_same_optimizer(self._placement, each, self._reference, self._step))
            if self._to_the_last_bits(each, updates[each.name])
        ]
        for whole in blind:
            row = updates[whole.name]
            row.status, row.sensitivity, row.note = "pass", None, "judged by its settings"
            verdict.waive(waivers.ROUNDED_AWAY, self._step, whole.key)

    def _to_the_last_bits(self, whole: Whole, row: TensorResult) -> bool:
        """Muon's floor is wide for its own 16 bits, and a gap within that may be a fault."""
        start = whole.start(self._reference, self._step)
        unproven = next(
            (c.unproven for c in reversed(self._verdict.compared) if c.row is row), None
        )
        if start is None or unproven is None or eps_of(start.dtype) > NARROW_EPS:
            return row.max_abs == 0
        return unproven[1] <= SAME_WEIGHTS * eps_of(start.dtype) * distance(start).two


def settings_apart(placement: Placement, whole: Whole, reference: Rank, step: int) -> Iterator[str]:
    ours = reference.steps[step].settings.get(whole.variables[0], {})
    for shard, _ in placement.parts[whole.name]:
        theirs = _under_both_names(shard.run.steps[step].settings.get(shard.variable.id, {}))
        for name in (each for each in ours if each in theirs):
            # A setting may have been through float32 on one side.
            if not math.isclose(ours[name], theirs[name], rel_tol=SAME_SETTING * eps_of("float32")):
                yield (
                    f"its {name} is {theirs[name]:.6g} on rank {shard.run.rank}, and "
                    f"{ours[name]:.6g} in the reference"
                )


def _under_both_names(settings: Mapping[str, float]) -> dict[str, float]:
    others = _IN_TORCH | {torch: keras for keras, torch in _IN_TORCH.items()}
    return {others[name]: settings[name] for name in others if name in settings} | dict(settings)


def own_rounding(found: Joined) -> Floor:
    if len(found.copies) > 1 and is_float(first := found.copies[0]):
        return distance(first) * eps_of(first.dtype)
    return Floor()


def compare_skips(verdict: Verdict, reference: Rank, ranks: Sequence[Rank], step: int) -> bool:
    """Judge which sides loss scaling has skipped this step on. Returns whether they agree."""
    key = Key("update", "the optimizer's step", "", "named")
    ours = reference.steps[step].skipped
    theirs = [each.rank for each in ranks if each.steps[step].skipped]
    if 0 < len(theirs) < len(ranks):
        where = ", ".join(map(str, theirs))
        verdict.fact(key, step, f"loss scaling skips it on rank {where} only")
    elif ours != bool(theirs):
        side = "reference" if ours else "candidate"
        problem = (
            f"loss scaling skips it in the {side} only. Gradients may rightly overflow sooner on "
            "one side: start from a lower scale"
        )
        verdict.fact(key, step, problem, if_so="inconclusive")
    elif ours:
        verdict.fact(key, step)
    return len(theirs) == len(ranks) * ours
