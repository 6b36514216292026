"""Whether two runs of one command are the same run."""

from collections.abc import Sequence

import numpy as np

from parity.core.arrays import eps_of, identical, is_float
from parity.core.errors import CaseError
from parity.judge.constants import LEAST_LOSS, UNSTEADY
from parity.judge.floors import distance
from parity.subjects.script.judging.expected import loss_of
from parity.subjects.script.lines import Kind
from parity.subjects.script.matching.readers import sources_of
from parity.subjects.script.matching.rows import inputs_by_pass
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank

_HOW_TO_SEED = (
    "Give it a fixed seed: torch.manual_seed, numpy.random.default_rng(0), a generator for the "
    "loader. Look too for the time, os.urandom, the order of a set, or a file that it changes."
)


def refuse(what: str) -> None:
    """`what` is what two runs of the reference differ in, if anything."""
    if what:
        raise CaseError(
            f"The reference does not repeat itself: two runs differ in {what}. {_HOW_TO_SEED}"
        )


def begin_alike(first: Sequence[Rank], later: Sequence[Rank], in_float64: bool) -> bool:
    """Whether two runs of one command, neither of them nudged, are the same up to the first update.

    The later one may have been given other weights, and then its loss tells nothing.
    """

    def alike(a: Rank, b: Rank) -> bool:
        given = ((b.read(s), b.get("value", 1, s.of)) for s in b.tensors("start", 1))
        own_weights = all(own is not None and identical(start, own) for start, own in given)
        is_fed = bool((sources := sources_of(b)) and sources.is_fed)
        kinds: list[Kind] = ["value"] if is_fed else ["value", "input"]
        if own_weights and not (in_float64 or is_fed):
            kinds.append("loss")
        lines = [(line, b.like(line)) for kind in kinds for line in a.tensors(kind, 1)]
        return a.steps[1].settings == b.steps[1].settings and all(
            other and _same(a.read(line), b.read(other)) for line, other in lines
        )

    return len(first) == len(later) and all(map(alike, first, later))


def data_apart(a: Rank, b: Rank) -> str:
    for step in sorted(a.steps.keys() & b.steps.keys()):
        ours, theirs = (
            [line for lines in inputs_by_pass(run, step).values() for line in lines]
            for run in (a, b)
        )
        if not (ours and theirs):  # a compiled step shows none
            continue
        if len(ours) != len(theirs):
            return f"the number of batches at step {step}"
        for one, other in zip(ours, theirs, strict=True):
            if not _same(a.read(one), b.read(other)):
                return f"the data (the model's argument {one.part[1:]}) at step {step}"
    return ""


def weights_apart(wholes: Wholes, other: Rank) -> str:
    for whole in wholes.values():
        theirs = whole.read(other, "value", 1)
        if theirs is None or not identical(wholes.first_value(whole), theirs):
            return f"the first values of {whole.name}"
    return ""


def loss_apart(base: Rank, draws: Sequence[Rank], eps: float) -> str:
    """The draws have the base's weights and inputs, but for their last bits."""
    ours, theirs = loss_of(base, 1), [loss_of(each, 1) for each in draws]
    if ours is None or not theirs or not np.isfinite(ours):
        return ""
    limit = eps**0.5 * max(abs(float(ours)), LEAST_LOSS)
    if all(each is None or abs(float(each) - float(ours)) > limit for each in theirs):
        return "the loss on the same weights and inputs, so the labels or some noise, at step 1"
    return ""


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    if identical(a, b) or a.shape != b.shape or not (is_float(a) and is_float(b)):
        return identical(a, b)
    eps = max(UNSTEADY * eps_of("float32"), eps_of(a.dtype), eps_of(b.dtype))
    return distance(a, b).largest <= eps * distance(a).largest
