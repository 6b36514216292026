"""What a failure may come from, other than the sharding."""

from collections.abc import Sequence

from parity.core.records import TensorResult
from parity.subjects.script.matching.names import joined
from parity.subjects.script.matching.wholes import Wholes
from parity.subjects.script.recording import Rank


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


def other_dtypes(reference: Rank, ranks: Sequence[Rank]) -> list[str]:
    def dtypes(run: Rank) -> set[str]:
        lines = [*run.tensors("output", 1), *run.tensors("gradient", 1)]
        return {each.dtype for each in lines if each.dtype.endswith("float16")}

    if not (narrow := {each for run in ranks for each in dtypes(run)} - dtypes(reference)):
        return []
    return [
        f"The candidate computes in {min(narrow)}, and the reference does not. Floors come from "
        "the reference, so give both the same precision."
    ]


def batch_statistics(wholes: Wholes, first: TensorResult) -> list[str]:
    statistics = (joined(first.layer, name) for name in ("running_mean", "moving_mean"))
    if first.check != "forward" or not wholes.named(*statistics):
        return []
    return [
        f"{first.layer} normalises by the statistics of the rows that it is given, so a batch that "
        "is split gives other values. Synchronise it over the ranks, as SyncBatchNorm does, or "
        "freeze it."
    ]
