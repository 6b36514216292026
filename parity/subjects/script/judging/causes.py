"""What follows from the checks that passed, and where in the script to look."""

from collections.abc import Iterator, Mapping, Sequence

from parity.core.records import TensorResult
from parity.core.wording import listed
from parity.judge.constants import EXPLAINS, NEXT_TO_NOTHING
from parity.judge.summary import first_failure
from parity.subjects.script.judging.expected import loss_of
from parity.subjects.script.judging.losses import Losses
from parity.subjects.script.matching.outputs import Layers
from parity.subjects.script.recording import Rank

_AFTER_RIGHT_OUTPUTS = (
    "The rows and the model's outputs agree, so look at the labels, and at how the loss is "
    "weighted and reduced."
)
_OWN_STEP = (
    "`update` passes since the reference's optimizer was given these gradients too: it shows only "
    "that the optimizers agree."
)


def causes(
    rows: Sequence[TensorResult], base: Rank, ranks: Sequence[Layers], names: Mapping[int, str]
) -> Iterator[str]:
    """Of the first failure. `names` are those of the reference's layers."""
    if not (first := first_failure(rows)) or not first.step:
        return
    statuses = {(row.check, row.status) for row in rows if row.step == first.step}

    def is_right(check: str) -> bool:
        return {status for each, status in statuses if each == check} == {"pass"}

    if first.check == "loss":
        if said := _mean_of_means(base, [each.run for each in ranks], first.step):
            yield said
        elif is_right("data") and is_right("forward"):
            yield _AFTER_RIGHT_OUTPUTS
    yield from filter(None, [_place(first, ranks, names)])
    if ("gradient", "fail") in statuses and is_right("update"):
        yield _OWN_STEP


def _mean_of_means(base: Rank, ranks: Sequence[Rank], step: int) -> str:
    """Said only where weighting each pass by its tokens closes the gap."""
    losses, wanted = Losses(ranks, step), loss_of(base, step)
    holders = [each.steps[step] for each in ranks if each.tensors("loss", step)]
    counts = [each.tokens.get(batch, 0) for each in holders for batch in each.batches]
    if wanted is None or len(counts) != len(losses.terms) or len(set(counts)) < 2:
        return ""
    mean = sum(n * loss for n, loss in zip(counts, losses.terms, strict=True)) / sum(counts)
    gap = abs(float(losses.plain(wanted)) - float(wanted))
    passes = len(counts) // len(holders)  # each loss may have been divided by their number
    left = min(abs(mean * n - float(wanted)) for n in (passes, len(counts)))
    if left > min(EXPLAINS * gap, max(NEXT_TO_NOTHING * gap, 1e-6 * abs(float(wanted)))):
        return ""
    who = "ranks" if passes == 1 else "micro-batches"
    return (
        f"It is a mean of means: the {who} have {listed([*map(str, counts)], 8)} tokens that "
        "count, and each divides by its own number. Divide by the number over all of them."
    )


def _place(first: TensorResult, ranks: Sequence[Layers], names: Mapping[int, str]) -> str:
    for rank in ranks:
        sites = rank.run.steps[first.step].sites
        if first.check == "forward":
            layer = first.layer if first.layer in names.values() else ""
            own = (key for key, (of, _) in rank.layers.items() if names.get(of) == layer)
            if site := next(filter(None, (sites.get(str(key)) for key in own)), ""):
                return f"The candidate calls {layer or 'the model'} at {site}."
        elif first.check in ("loss", "gradient") and "backward" in sites:
            return f"The candidate's backward pass begins at {sites['backward']}."
        elif first.check in ("update", "state") and "step" in sites:
            return f"The candidate's optimizer is called at {sites['step']}."
    return ""
