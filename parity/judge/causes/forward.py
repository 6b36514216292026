"""Causes of a wrong layer output or loss."""

from parity.judge.causes.evidence import Evidence, common_factor
from parity.judge.constants import SLIGHTLY_OFF


def of_output(evidence: Evidence) -> str:
    if not (own := evidence.own) or own.row.ratio is None or own.key.role == "named":
        return ""
    name = "the model" if own.key.is_models_output else own.key.layer
    if own.row.step > 1:
        return (
            f"It was right a step earlier, so {name} may keep something stale: look for a copy of "
            "its weights or a cached value that is not renewed after the optimizer's step."
        )
    before = "No earlier output is wrong"
    if own.scale or 1 - (own.row.cosine or 0) < SLIGHTLY_OFF:
        return (
            f"{before}, and this one is only {'scaled' if own.scale else 'slightly off'}: look for "
            f"another constant or formula in {name} or just before it, such as an epsilon, a scale "
            "or an approximation."
        )
    if _is_on_shards(evidence, own.key.layer):
        return (
            f"{before}, and {name} works on shards: look in it, or just before it, for a shard "
            "that is taken for the whole, as in a wrong cut or offset, or a norm over one shard."
        )
    blame = evidence.blame
    spares_rank_0 = blame and blame.wrong and 0 in blame.holders and 0 not in blame.wrong
    if evidence.setting.splits_batch and spares_rank_0:
        return (
            f"{before}, and the first rank's part is right: look for what {name} needs from the "
            "ranks before it, such as a running state or the offset of its positions."
        )
    return (
        f"{before}, so compare what {name} computes on the two sides: its formula, its settings, "
        "what else it reads, such as a mask, and the code just before it."
    )


def _is_on_shards(evidence: Evidence, layer: str) -> bool:
    """A weight of its own is split, or one of the module around it."""
    around = layer.rpartition("/" if "/" in layer else ".")[0] or layer
    inside = (f"{around}.", f"{around}/")
    return any(key.name.startswith(inside) for key in evidence.split)


def of_loss(evidence: Evidence) -> str:
    if not (own := evidence.own) or own.row.ratio is None or own.key.role == "named":
        return ""
    setting, gradients = evidence.setting, evidence.of_weights("gradient")
    opening = "The outputs agree" if evidence.passes("forward") else "No output is seen to differ"
    if evidence.passes("gradient") and not setting.shrinks_gradients:
        return (
            f"{opening}, and the gradients pass, so only the number differs: look at how the loss "
            "is scaled, or reduced for the log."
        )
    if common_factor(gradients) and not setting.shrinks_gradients:
        return (
            f"{opening}, and all gradients are off by one factor: look at what the loss is divided "
            "or multiplied by."
        )
    is_in_parts = setting.splits_batch or evidence.micro_batches > 1
    if is_in_parts and not setting.weighs_alike:
        return (
            f"{opening}, and the batch is in parts: look at how their losses are weighted, since a "
            "mean of means is wrong if the parts differ. Then look at each part's labels."
        )
    return (
        f"{opening}, so look at the loss's own terms: its labels, its mask, what it sums over, and "
        "the weight of each term."
    )
