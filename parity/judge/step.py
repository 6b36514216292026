"""The verdict on one step's tensors, whether they come from a case, a script or a trace."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from parity.core.arrays import is_float, widened
from parity.core.keys import Key, Role
from parity.core.pieces import Joined, Value, join, stored_joins
from parity.core.sides import Trace
from parity.judge import waivers
from parity.judge.constants import NARROW_EPS, K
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
    forward = stored_joins((k, join(v)) for k, v in step.tensors.items() if k.check == "forward")
    found = {**step.tensors, **forward}
    one_sided = sorted(k for k in expected.trace.keys() ^ forward.keys() if k.role == "layer")
    unseen = dict.fromkeys(one_sided, "") | dict(step.unseen)
    for key, reason in unseen.items():
        if doubt := _why_uncovered(key, step):
            verdict.fact(key, number, doubt, if_so="inconclusive")
        else:
            verdict.waive(_IF_UNSEEN[key.role], number, key, reason)
    reference = {key: value for key, value in expected.trace.items() if key not in unseen}

    @functools.cache
    def passes(key: Key) -> bool:
        floor = expected.floors.get(key, Floor())
        return verdict.passes(key, reference.get(key), join(found.get(key)), floor)

    def adds_up(key: Key) -> bool:
        return _adds_up(forward[key], reference[key], expected.floors.get(key, Floor()))

    outputs = {key: forward[key] for key in reference if key in forward}
    for key in list(_without_effect(reference, outputs, step, passes, adds_up)):
        if adds_up(key):
            verdict.waive(waivers.PARTIAL_SUM, number, key)
        elif key in step.guessed and _is_covered(key, step, outputs[key], verdict):
            verdict.waive(waivers.OTHER_MEANING, number, key)
        else:
            doubt = (
                "it differs and is no partial sum, yet what follows it is right. If it is meant "
                "to differ, give that layer another name on one side"
            )
            verdict.fact(key, number, doubt, if_so="inconclusive")
        del found[key], reference[key]
    found = {key: value for key, value in found.items() if key not in unseen}
    verdict.compare(number, reference, found, expected.floors)
    return found


def _why_uncovered(key: Key, step: Step) -> str:
    if key.role == "slot" and not step.feeds_later_steps:
        return "the candidate keeps no such slot, and only a later step would tell: raise --steps"
    if key.is_models_output and key in step.unused:
        return (
            "the candidate returns nothing that fits it, and the loss does not depend on it. "
            "Return it in the reference's layout, or on neither side"
        )
    return ""


def _is_covered(key: Key, step: Step, found: Joined, verdict: Verdict) -> bool:
    """In 16 bits the gradients are judged too coarsely to clear a tensor that is plainly off."""
    coarse = verdict.tolerance.eps > NARROW_EPS and len(found.copies) == 1
    return key not in step.unused and not coarse


def _without_effect(
    reference: Trace,
    outputs: Mapping[Key, Joined],
    step: Step,
    passes: Callable[[Key], bool],
    adds_up: Callable[[Key], bool],
) -> Iterator[Key]:
    """The forward tensors that differ, while what is computed from them does not."""

    def all_right(keys: Iterable[Key]) -> bool:
        keys = [key for key in keys if reference[key] is not None]
        return bool(keys) and all(map(passes, keys))

    def of_role(*roles: Role) -> Iterator[Key]:
        return (key for key in reference if key.role in roles)

    completed = set(_completed_later(outputs, passes))
    ends = [key for key in outputs if key.is_models_output and key not in step.guessed]
    for key, found in outputs.items():
        may_be_a_term = step.loss_may_sum and key.is_models_output and len(found.copies) > 1
        if key in completed:
            yield key
        elif key in step.unused or not (key in step.guessed or may_be_a_term) or passes(key):
            continue
        elif key in step.guessed:
            if (
                all_right(ends)
                if ends
                else all_right(of_role("loss")) or all_right(of_role("weight"))
            ):
                yield key
        elif adds_up(key) and all_right(of_role("loss")):
            yield key


def _completed_later(outputs: Mapping[Key, Joined], passes: Callable[[Key], bool]) -> Iterator[Key]:
    """Inside a right row-parallel layer each rank has only its share of a sum.

    Such a tensor is to blame only if the next one that can be judged is wrong too, and is not the
    output of an enclosing module that has brought the ranks to agree.
    """
    waiting: list[Key] = []
    for key, found in outputs.items():
        ranks_differ = len(found.copies) > 1
        if ranks_differ and key.role == "layer":
            if not passes(key):
                waiting.append(key)
        elif waiting and (key.role == "layer" or key.is_models_output):
            for each in waiting:
                inside = key.is_models_output or each.layer.startswith(f"{key.layer}.")
                if passes(key) or (inside and not ranks_differ):
                    yield each
            waiting = []
    yield from waiting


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
