"""The verdict on one step's tensors, whether they come from a case, a script or a trace."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from parity.core.arrays import is_float, widened
from parity.core.keys import Key, Role
from parity.core.pieces import Joined, Value, join, stored_joins
from parity.core.sides import Trace
from parity.core.spill import OnDemand, without
from parity.judge import waivers
from parity.judge.constants import NARROW_EPS, NEXT_TO_NOTHING, K
from parity.judge.floors import Floor, distance
from parity.judge.verdict import Verdict
from parity.judge.waivers import Waiver


@dataclass(frozen=True)
class Expected:
    """The reference's tensors in the order of the run, and their floors."""

    trace: Trace
    floors: dict[Key, Floor]


@dataclass(frozen=True)
class Step:
    """What the candidate did. A step may be judged in parts: its pass, and then its update."""

    tensors: Mapping[Key, Value]
    unseen: Mapping[Key, str] = field(default_factory=dict)
    """The tensors that it can't show, each with the reason if that is not the usual one."""
    guessed: Collection[Key] = ()
    """The forward tensors of which it is only a guess that they mean what the reference's do."""
    unused: Collection[Key] = ()
    """The forward tensors that the loss does not depend on, so that no later check covers them."""
    feeds_later_steps: bool = True
    """Whether some update that is judged depends on the optimizer's slots."""
    loss_may_sum: bool = False
    """Whether the model may return partial sums, for the loss to add up."""


_IF_UNSEEN: dict[Role, Waiver] = {
    "layer": waivers.UNSEEN_OUTPUT,
    "output": waivers.UNSEEN_OUTPUT,
    "training output": waivers.UNSEEN_OUTPUT,
    "loss": waivers.UNSEEN_LOSS,
    "input": waivers.UNSEEN_INPUT,
    "slot": waivers.UNSEEN_SLOT,
}


def judge_step(
    verdict: Verdict, number: int, expected: Expected, step: Step
) -> Mapping[Key, Value]:
    """Every tensor is compared, waived or inconclusive. Returns those that were compared."""
    forward = stored_joins((k, join(step.tensors[k])) for k in step.tensors if k.check == "forward")
    found = OnDemand({k: lambda k=k: forward.get(k) or step.tensors[k] for k in step.tensors})
    one_sided = sorted(k for k in expected.trace.keys() ^ forward.keys() if k.role == "layer")
    unseen = dict.fromkeys(one_sided, "") | dict(step.unseen)
    for key, reason in unseen.items():
        if doubt := _why_uncovered(key, step):
            verdict.fact(key, number, doubt, if_so="inconclusive")
        else:
            verdict.waive(_IF_UNSEEN[key.role], number, key, reason)
    seen, left_out = Expected(without(expected.trace, unseen), expected.floors), set(unseen)
    differences = _Differences(verdict, seen, found, step)
    for key, waiver in list(differences.without_effect()):
        if waiver:
            verdict.waive(waiver, number, key)
        else:
            doubt = (
                "it differs and is no partial sum, yet what follows it is right. If it is meant "
                "to differ, give that layer another name on one side"
            )
            verdict.fact(key, number, doubt, if_so="inconclusive")
        left_out.add(key)
    compared = without(found, left_out)
    verdict.compare(number, without(expected.trace, left_out), compared, expected.floors)
    return compared


def _why_uncovered(key: Key, step: Step) -> str:
    if key.role == "slot" and not step.feeds_later_steps:
        return "the candidate keeps no such slot, and only a later step would tell: raise --steps"
    if key.is_models_output and key in step.unused:
        return (
            "the candidate returns nothing that fits it, and the loss does not depend on it. "
            "Return it in the reference's layout, or on neither side"
        )
    return ""


class _Differences:
    """Finds the forward tensors that differ while what is computed from them does not."""

    def __init__(
        self, verdict: Verdict, expected: Expected, found: Mapping[Key, Value], step: Step
    ) -> None:
        self._verdict, self._expected, self._found, self._step = verdict, expected, found, step
        self._outputs = {
            k: join(found[k]) for k in expected.trace if k.check == "forward" and k in found
        }
        self._is_coarse = verdict.tolerance.eps > NARROW_EPS
        self._passes = functools.cache(self._compare)

    def without_effect(self) -> Iterator[tuple[Key, Waiver | None]]:
        """Each with its waiver, or with None if it is too little known to fail or to pass."""
        step, completed = self._step, set(self._completed_later())
        for key, found in self._outputs.items():
            is_guess = key in step.guessed and key not in step.unused
            may_be_summed = step.loss_may_sum and key.is_models_output and key not in step.unused
            if not (key in completed or is_guess or may_be_summed) or self._passes(key):
                continue
            is_term = _adds_up(found, self._expected.trace[key], self._floor(key))
            if is_term and (key in completed or self._all_pass(self._of_role("loss"))):
                yield key, waivers.PARTIAL_SUM
            elif key in completed:
                yield key, waivers.OTHER_MEANING if is_guess else None
            elif is_guess and self._leaves_no_trace(key):
                # In 16 bits the gradients are judged too coarsely to clear what is plainly off.
                yield key, None if self._is_coarse else waivers.OTHER_MEANING

    def _leaves_no_trace(self, key: Key) -> bool:
        """A small fault may fade below the limit on its way to the output, but not to nothing."""
        ends = [k for k in self._outputs if k.is_models_output and k not in self._step.guessed]
        options = [ends] if ends else [self._of_role("loss"), self._of_role("weight")]
        if not (after := next(filter(self._all_pass, options), None)):
            return False
        left = float(np.median([self._share_wrong(each) for each in after]))
        return self._is_coarse or left <= NEXT_TO_NOTHING * self._share_wrong(key)

    def _completed_later(self) -> Iterator[Key]:
        """Inside a right row-parallel layer each rank has only its share of a sum.

        Such a tensor is to blame only if the next one that can be judged is wrong too, and is not
        the output of an enclosing module that has brought the ranks to agree.
        """
        waiting: list[Key] = []
        for key, found in self._outputs.items():
            ranks_differ = len(found.copies) > 1
            if ranks_differ and key.role == "layer":
                if not self._passes(key):
                    waiting.append(key)
            elif waiting and (key.role == "layer" or key.is_models_output):
                for each in waiting:
                    inside = key.is_models_output or each.layer.startswith(f"{key.layer}.")
                    if self._passes(key) or (inside and not ranks_differ):
                        yield each
                waiting = []
        yield from waiting

    def _compare(self, key: Key) -> bool:
        found = join(self._found.get(key))
        return self._verdict.passes(key, self._expected.trace[key], found, self._floor(key))

    def _all_pass(self, keys: list[Key]) -> bool:
        return bool(keys) and all(map(self._passes, keys))

    def _of_role(self, role: Role) -> list[Key]:
        trace = self._expected.trace
        return [key for key in trace if key.role == role and trace[key] is not None]

    def _floor(self, key: Key) -> Floor:
        return self._expected.floors.get(key, Floor())

    def _share_wrong(self, key: Key) -> float:
        expected, copies = self._expected.trace[key], join(self._found[key]).copies
        if expected is None or not copies or any(each.shape != expected.shape for each in copies):
            return 1.0
        return max(distance(each, expected).two for each in copies) / (distance(expected).two or 1)


def _adds_up(found: Joined, expected: np.ndarray | None, floor: Floor) -> bool:
    """Each term may be on several ranks, and a bias may be added to each or to their sum."""
    count = len(found.copies)
    if count < 2 or expected is None or not is_float(expected):
        return False
    if any(each.shape != expected.shape for each in found.copies):
        return False
    total = sum(map(widened, found.copies))
    for repeats in (each for each in range(1, count + 1) if count % each == 0):
        gap = np.asarray(total / repeats - widened(expected))
        gaps = [gap]
        for channels in {1, gap.ndim - 1} if gap.ndim > 1 else ():
            others = tuple(axis for axis in range(gap.ndim) if axis != channels)
            if gap.size > gap.shape[channels]:
                gaps.append(gap - gap.mean(others, keepdims=True))
        if min(distance(each).two for each in gaps) <= K * count * floor.two:
            return True
    return False
