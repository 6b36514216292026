"""Causes of a wrong update, where the gradients are right."""

from collections.abc import Sequence

from parity.core.wording import listed
from parity.judge.causes.evidence import Evidence, Seen, common_factor
from parity.judge.constants import NEAR_SIZE, NEARLY_ALL_TENSORS


def of_update(evidence: Evidence) -> str:
    if not (own := evidence.own) or own.row.ratio is None:
        return ""
    if own.key.role == "named":
        return _of_clipped(evidence)
    if own.is_zero:
        return (
            "The weight did not move: look for an optimizer that lacks it or holds a copy of it, "
            "or for a step that is skipped."
        )
    if own.row.cosine is None:
        return (
            "The reference leaves this weight as it is: look for a step that is skipped, or a "
            "weight that is frozen, on one side or on some ranks only."
        )
    opening = "The gradients agree" if evidence.passes("gradient") else "No gradient is wrong"
    slots = [each for each in evidence.seen if each.key.role == "slot" and each.is_wrong]
    if counts := [each.key.name for each in slots if each.is_miscounted]:
        return (
            f"{opening}, and {counts[0]} does not: look for an optimizer step too many or too few."
        )
    if evidence.fails("replicas"):
        return (
            f"{opening}, yet the ranks step differently: look for clipping, or another scale, that "
            "each rank works out from its own part."
        )
    updates = evidence.of_weights("update")
    if factor := common_factor(updates):
        by_ranks = any(abs(factor / evidence.ranks**n - 1) < NEAR_SIZE for n in (1, -1))
        if slots and not (by_ranks and evidence.ranks > 1):
            return (
                f"{opening}, and the updates and the slots are all scaled: look for clipping with "
                "another norm or limit, and then at the rate."
            )
        return f"{opening}, and all updates are off by one factor: look at the learning rate."
    return f"{opening}, {_of_weights(evidence, updates)}"


def _of_clipped(evidence: Evidence) -> str:
    """A script's gradient after clipping is the only tensor of `update` that is no weight."""
    if not evidence.first.name.endswith("(clipped gradient)"):
        return ""
    return (
        "The gradients agree before clipping, and not after it: look at the clipping, its limit, "
        "and whether its norm counts every shard once."
    )


def _of_weights(evidence: Evidence, updates: Sequence[Seen]) -> str:
    wrong = [each.key for each in updates if each.is_wrong]
    right = [each.key for each in updates if not each.is_wrong]
    if not right or len(wrong) >= NEARLY_ALL_TENSORS * len(updates):
        return "so compare the optimizers: their kind, and settings such as decay and epsilon."
    whole = [key for key in right if key not in evidence.split]
    if all(key in evidence.split for key in wrong) and 2 * len(whole) > len(right):
        return (
            "and only split weights move wrongly: look for a norm or another statistic that the "
            "optimizer takes over one shard."
        )
    return (
        f"and only {listed([key.name for key in wrong])} moved wrongly: look at the optimizer's "
        "groups, for another decay or rate."
    )
