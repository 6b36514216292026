"""The `checkpoint` check: a resumed run must begin where the one that saved stood."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.pieces import Joined
from parity.judge.step import Expected, Step, judge_step
from parity.judge.verdict import Verdict
from parity.subjects.script.border import SKETCHED, Moment
from parity.subjects.script.encoding import decoded
from parity.subjects.script.judging.updates import settings_apart
from parity.subjects.script.lines import Tensor
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.wholes import Whole
from parity.subjects.script.recording import Rank, Writer, index_path

_BY_CHANCE = 1 / 16
"""Of a sketch. Other weights share fewer hashes than this."""


def moments_of(ranks: Sequence[Rank]) -> list[Moment]:
    """In the order of the run, each with the sketch of all ranks' weights."""
    found: dict[str, Moment] = {}
    for run in ranks:
        line = run.find("border", 0, 0)
        for own in decoded(list[Moment], json.loads(run.read_bytes(line))) if line else ():
            moment = found.setdefault(own.name, own)
            moment.sketch = sorted({*moment.sketch, *own.sketch})[:SKETCHED]
            moment.totals += own.totals if moment is not own else []
    return list(found.values())


def nearest(moments: Sequence[Moment], start: Moment) -> Moment | None:
    """The latest whose weights are most like those at `start`. None if all have others."""

    def shared(moment: Moment) -> int:
        return len(set(moment.sketch) & set(start.sketch))

    def totals(moment: Moment) -> set[int]:
        """If the ranks hold replicas, and if they hold shards."""
        return {moment.totals[0], sum(moment.totals)}

    best = max(reversed(moments), key=lambda m: (shared(m), bool(totals(m) & totals(start))))
    return best if shared(best) > _BY_CHANCE * len(start.sketch) else None


@dataclass(frozen=True)
class Saved:
    """Where the candidate stood after the step from which it is resumed."""

    step: int
    tensors: Rank
    """Its weights and slots, whole, under the reference's numbers."""
    numbers: dict[str, list[int]]
    ended: Moment
    """That step's end, by when the scaler and the schedulers have followed the optimizer."""

    @classmethod
    def written(cls, folder: Path, placement: Placement, ended: Moment) -> "Saved":
        """`placement` is of the run that has recorded where it saves."""
        writer = Writer(folder, 0, 1, "given")
        for owner, whole in placement.with_followers():
            value = owner.joined(whole, "value", 1).first
            for variable in whole.variables if value is not None else ():
                writer.add_array(Tensor(kind="start", step=1, of=variable), np.asarray(value))
            for name, slot in _slots(owner, whole):
                writer.add_array(
                    Tensor(kind="slot", step=1, of=whole.variables[0], part=name), slot
                )
        writer.close()
        numbers = {name: each.variables for name, each in placement.wholes.items()}
        return cls(ended.step, Rank(index_path(folder, 0)), numbers, ended)

    def judge(self, verdict: Verdict, placement: Placement, ranks: Sequence[Rank]) -> None:
        """`ranks` have resumed, and the `placement`'s survey has gone on from the same step."""
        wholes = placement.wholes
        if any(each.variables != self.numbers.get(name) for name, each in wholes.items()):
            raise CaseError(f"The reference has other variables after step {self.step}.")
        for owner, whole in placement.with_followers():
            key, number = Key.named("checkpoint", whole.name), whole.variables[0]
            if (value := self.tensors.get("start", 1, number)) is not None:
                found = owner.joined(whole, "value", 1)
                is_own = whole.role == "buffer" and found.copies  # DDP copies it as a pass begins
                _compare(verdict, key, value, Joined(found.copies[:1]) if is_own else found)
            if any(number in each.optimizers for each in wholes.survey.steps.values()):
                self._judge_optimizer(verdict, owner, whole)
        start = moments_of(ranks)[0]
        self._judge_schedules(verdict, start)
        scaler = start.scaler
        for name, was in self.ended.scaler.items():
            problem = f"it is {scaler.get(name, math.nan):g}, and was {was:g}"
            key = Key.named("checkpoint", f"the loss scaler's {name}")
            verdict.fact(key, 0, problem * (scaler.get(name) != was))

    def _judge_schedules(self, verdict: Verdict, start: Moment) -> None:
        """One that is behind may give the right rate for now, and drop it too late."""
        for (kind, was), (its, now) in zip(self.ended.schedules, start.schedules, strict=False):
            said = f"has come to {now}, and had come to {was}" * (kind == its and now < was)
            if said and kind == "LambdaLR":  # its function may add the steps that came before
                verdict.note(f"The resumed run's {kind} {said}.")
            else:
                verdict.fact(Key.named("checkpoint", f"the {kind}"), 0, said and f"it {said}")

    def _judge_optimizer(self, verdict: Verdict, placement: Placement, whole: Whole) -> None:
        survey, number = placement.wholes.survey, whole.variables[0]
        lines = (each for each in self.tensors.tensors("slot", 1) if each.of == number)
        for line in lines if number in survey.steps[1].optimizers else ():
            key = Key("checkpoint", f"{whole.name}:{line.part}", whole.key.layer, "named")
            held = [
                s.run.find("slot", 0, s.variable.id, line.part)
                for s, _ in placement.parts[whole.name]
            ]
            if not any(held):
                verdict.fact(key, 0, "the optimizer has none: its state was not loaded")
            elif (found := placement.slot(whole, 0, line.part, line.shape)) is None:
                verdict.fact(key, 0, "it is in an unknown layout", if_so="inconclusive")
            else:
                _compare(verdict, key, self.tensors.read(line), found)
        for step in survey.steps:
            if problem := next(settings_apart(placement, whole, survey, step), ""):
                key = Key("checkpoint", "the optimizer's settings", "optimizer", "named")
                verdict.fact(key, 0, f"at step {self.step + step}, {problem}")
                return


def _compare(verdict: Verdict, key: Key, saved: np.ndarray, found: Joined) -> None:
    """To the bit. A count may come back in another type."""
    if not saved.ndim:
        found = found.mapped(lambda each: np.asarray(each, saved.dtype))
    judge_step(verdict, 0, Expected({key: saved}, {}), Step({key: found}))


def _slots(placement: Placement, whole: Whole) -> Iterator[tuple[str, np.ndarray]]:
    """Those that the reference has too, since it is to go on from them."""
    survey = placement.wholes.survey
    lines = (t for step in survey.steps for t in survey.tensors("slot", step))
    for name, shape in {t.part: t.shape for t in lines if t.of == whole.variables[0]}.items():
        found = placement.slot(whole, 0, name, whole.shape if shape else ())
        found = found or placement.slot(whole, 0, name, shape)
        if found and found.first is not None:
            yield name, found.first
        elif shape:
            raise CaseError(
                f"The candidate's optimizer has no {name} for {whole.name} in a known layout, so "
                "the reference can't go on from there. Give a --reference with the same optimizer."
            )
