"""What follows from the checks that passed, and where in the script to look."""

import re
from collections.abc import Iterator, Mapping, Sequence

from parity.core.records import TensorResult
from parity.core.wording import listed
from parity.judge.causes.evidence import Setting
from parity.judge.constants import EXPLAINS, NEXT_TO_NOTHING, SLIGHTLY_OFF
from parity.judge.diagnosis import Cause
from parity.judge.summary import first_failure
from parity.subjects.script.judging.expected import loss_of
from parity.subjects.script.judging.losses import Losses
from parity.subjects.script.judging.outputs import ROWS
from parity.subjects.script.matching.outputs import Layers
from parity.subjects.script.matching.readers import Side
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank

_OTHER_VALUES = (
    "The ranks get rows that the reference has at none of these steps: look at how each side "
    "prepares them, as in scaling, cropping or tokenising, and then at which rows it draws."
)
_OTHER_ORDER = (
    "The ranks get the reference's rows, but at other steps: look at the shuffle's seed, at the "
    "epoch that it is given, and at how leftover rows are dealt out."
)
_SCHEDULE = (
    "The rate was the same a step earlier: look at the schedule, its length, and how often it is "
    "stepped."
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

    if first.check == "loss" and (said := _mean_of_means(base, [r.run for r in ranks], first.step)):
        yield Cause(said)
    elif first.name == ROWS.name and _has_foreign_rows(first):
        yield Cause(_OTHER_ORDER if _has_only_known_rows(base, ranks) else _OTHER_VALUES)
    elif first.check == "update" and (
        setting := re.search(r"its (\S+) is \S+ on rank", first.note)
    ):
        is_scheduled = first.step > 1 and setting[1] in ("lr", "learning_rate")
        yield Cause(
            _SCHEDULE if is_scheduled else f"Look at where the optimizer gets {setting[1]}."
        )
    yield from filter(None, [_place(first, ranks, names)])
    if first.check != "data" and ("gradient", "fail") in statuses and is_right("update"):
        yield _OWN_STEP


def setting_of(base: Rank, ranks: Sequence[Rank], step: int) -> Setting:
    """Gradients are read before clipping only if both sides clip with torch's functions."""
    is_read_before = all(each.tensors("unclipped", step) for each in (base, *ranks))
    return Setting(
        shrinks_gradients=bool(base.steps[step].shrunk) and not is_read_before,
        weighs_alike=any(each.steps[step].tokens for each in ranks),
    )


def of_start(row: TensorResult, wholes: Wholes) -> str:
    """Of a variable whose first value differs, though the reference does not draw it."""
    opening = "The reference loads or computes it"
    if not any(each.name == row.name and each.role == "weight" for each in wholes.values()):
        return f"{opening}, and it is no weight: look at how each side computes or restores it."
    if (row.cosine or 0) > 1 - SLIGHTLY_OFF:
        return f"{opening}, and the values are close: look for a scale or a cast as it is loaded."
    return (
        f"{opening}, so look at how it is loaded or set: a key that is passed over, as under "
        "strict=False, a prefix, a slice, or another seed of NumPy's."
    )


def _has_foreign_rows(first: TensorResult) -> bool:
    return "none of the reference's" in first.note or "are not the reference's" in first.note


def _has_only_known_rows(base: Rank, ranks: Sequence[Layers]) -> bool:
    ours, theirs = Side([base]), Side([each.run for each in ranks])
    return {row for _, row in theirs.rows_read()} <= {row for _, row in ours.rows_read()}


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
        if first.check == "forward" and "after step" not in first.name:
            layer = first.layer if first.layer in names.values() else ""
            own = (key for key, (of, _) in rank.layers.items() if names.get(of) == layer)
            if site := next(filter(None, (sites.get(str(key)) for key in own)), ""):
                return f"The candidate calls {layer or 'the model'} at {site}."
        elif first.check in ("loss", "gradient") and "backward" in sites:
            return f"The candidate's backward pass begins at {sites['backward']}."
        elif first.check in ("update", "state") and "step" in sites:
            return f"The candidate's optimizer is called at {sites['step']}."
    return ""
