"""What was tested, and what a failure may come from other than the sharding."""

import math
from collections.abc import Mapping, Sequence

from parity.core.records import SideRecord, TensorResult, WeightPlacement
from parity.core.wording import count, percent
from parity.judge.placement import split_fraction
from parity.subjects.script.matching.names import joined
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank

_KINDS = {"cpu": "the CPU", "cuda": "real GPUs", "stand-in": "stand-in GPUs"}


def draws_at_random(wholes: Wholes, first: TensorResult) -> str:
    """Why the failure shows nothing, if random numbers inside the model may be its cause."""
    step = wholes.survey.steps.get(first.step)
    if not step or not step.random or first.check not in ("forward", "loss", "gradient"):
        return ""
    order = [
        wholes.names.layers.get(each.of) for each in wholes.survey.tensors("output", step.step)
    ]
    layer = wholes.names.layers.get(step.random[0], "")
    inside = not layer or first.layer.startswith(f"{layer}.")
    earlier = order[: order.index(layer)] if layer in order else []
    if first.check == "forward" and first.layer in earlier and not inside:
        return ""
    return (
        f"{f'The layer {layer!r}' if layer else 'The model'} draws random numbers in training, "
        "which the ranks can't be expected to share with the reference, and the sides part at "
        f"{first.name}. Turn that randomness off on both sides."
    )


def sides(reference: Rank, ranks: Sequence[Rank]) -> dict[str, SideRecord]:
    def of(runs: Sequence[Rank]) -> SideRecord:
        devices = {device for run in runs for device in run.steps[1].devices}
        stood_in = {name for run in runs for step in run.steps.values() for name in step.stood_in}
        kinds = {each.partition(":")[0] for each in devices} & _KINDS.keys()
        kind = "stand-in" if stood_in else max(kinds, default=None)  # cuda, if any is
        return SideRecord(
            ranks=runs[0].header.world_size,
            devices=len(devices) or None,
            device=kind,
            stood_in=sorted(stood_in, key=str.lower),
        )

    return {"reference": of([reference]), "candidate": of(ranks)}


def shared_device(found: Mapping[str, SideRecord]) -> str | None:
    kinds = {each.device for each in found.values()}
    return kinds.pop() if len(kinds) == 1 else None


def what_was_tested(
    found: Mapping[str, SideRecord], plan: Sequence[WeightPlacement], is_repeat: bool
) -> str:
    return f"{_ranks(found, plan, is_repeat)} {_devices(found)}".rstrip()


def _devices(found: Mapping[str, SideRecord]) -> str:
    ours, theirs = (_KINDS.get(each.device or "") for each in found.values())
    if not (ours and theirs):
        return ""
    text = f"The reference ran on {ours}, and the candidate on {theirs}."
    text = f"Both ran on {ours}." if ours == theirs else text
    if names := sorted({name for each in found.values() for name in each.stood_in}, key=str.lower):
        text += f" The CPU stood in for these, whose GPU code was not judged: {', '.join(names)}."
    return text


def _ranks(
    found: Mapping[str, SideRecord], plan: Sequence[WeightPlacement], is_repeat: bool
) -> str:
    """So that a forgotten launcher does not look like a sharded pass."""
    ours, theirs = (
        count(each.ranks, "rank") + (f" on {count(each.devices, 'device')}" if each.devices else "")
        for each in found.values()
    )
    text = f"The reference had {ours} and the candidate {theirs}"
    if is_repeat and found["reference"].ranks == found["candidate"].ranks:
        return f"{text}. Both are one command, so this is only a test of repeatability."
    if (size := found["candidate"].ranks) == 1:
        return f"{text}, so nothing was sharded."
    text += f", with {percent(split_fraction(plan))} of the weights split"
    if kept := [each for each in plan if each.state != "split" and len(each.local_shapes) < size]:
        share = sum(math.prod(w.shape) for w in kept) / sum(math.prod(w.shape) for w in plan)
        text += f", and {percent(share)} each kept whole by some of the ranks"
    return f"{text}."


def batch_statistics(wholes: Wholes, first: TensorResult) -> list[str]:
    statistics = (joined(first.layer, name) for name in ("running_mean", "moving_mean"))
    if first.check != "forward" or not wholes.named(*statistics):
        return []
    return [
        f"{first.layer} normalises by the statistics of the rows that it is given, so a batch that "
        "is split gives other values. Synchronise it over the ranks, as SyncBatchNorm does, or "
        "freeze it."
    ]


def other_versions(reference: Rank, candidate: Rank) -> list[str]:
    ours, theirs = (each.end.packages if each.end else {} for each in (reference, candidate))
    names = sorted(name for name in ours if theirs.get(name, ours[name]) != ours[name])
    each = ", ".join(f"{name} {ours[name]} and {theirs[name]}" for name in names)
    return [f"The reference and the candidate have other versions: {each}."] if names else []
