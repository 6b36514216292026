"""Causes of a wrong gradient, where the loss is right."""

from collections.abc import Sequence

from parity.core.wording import listed
from parity.judge.causes.evidence import Evidence, Seen, common_factor, usual_factor
from parity.judge.constants import NEARLY_ALL_TENSORS


def of_gradient(evidence: Evidence) -> str:
    if not (own := evidence.own) or own.key.role == "named":
        return ""
    if own.is_zero or "is None" in own.row.note:
        return (
            "No gradient reaches it: look for a detach, a no_grad, a frozen weight, or a "
            "collective that autodiff can't see."
        )
    gradients = evidence.of_weights("gradient")
    is_after_a_right_pass = evidence.passes("loss") or evidence.passes("forward")
    if own.row.ratio is None or not gradients or not is_after_a_right_pass:
        return ""
    wrong = [each for each in gradients if each.is_wrong]
    if not wrong:
        return "The weights' gradients are right: look at the backward pass of the first layer."
    if evidence.setting.shrinks_gradients and (cause := _behind_clipping(evidence, gradients)):
        return cause
    if common_factor(gradients):
        return (
            "All gradients are off by this one factor: look at what the loss or the gradients are "
            "divided or multiplied by on their way to the optimizer."
        )
    if len(wrong) >= NEARLY_ALL_TENSORS * len(gradients) and gradients[0].is_wrong:
        return _of_all(evidence)
    return _of_some(gradients, wrong)


def reduced_too_late(evidence: Evidence) -> str:
    """The ranks' gradients differ where clipping begins, and agree at the optimizer."""
    if not (own := evidence.own) or (own.key.check, own.key.role) != ("gradient", "weight"):
        return ""
    clipped = own.key.owner.under("update", "clipped gradient")
    if evidence.copies_agree(own.key) is not False or not evidence.copies_agree(clipped):
        return ""
    return (
        "The ranks' gradients differ when they are clipped, and agree afterwards: each rank clips "
        "its own. Reduce them before clipping."
    )


def _behind_clipping(evidence: Evidence, gradients: Sequence[Seen]) -> str:
    """Clipping passes one gradient's error on to all the others, as a factor."""
    scaled = [each for each in gradients if each.scale]
    unscaled = [each for each in gradients if each.is_wrong and not each.scale]
    if len(scaled) < 2:
        return ""
    alike = {each.key for each in usual_factor(gradients)[1]}
    odd = [each for each in gradients if each.is_wrong and each.key not in alike]
    # Where each rank has a factor of its own, a split weight's gradient has several.
    by_rank = evidence.copies_agree(scaled[0].key) is False
    by_rank &= all(each.key.owner in evidence.split for each in unscaled)
    share_one = 2 * len(alike) > len(scaled)
    if odd and share_one and not by_rank and scaled[0] is gradients[0]:
        clipping = "The gradients that differ only in size may do so through clipping."
        return f"{clipping} {_of_some(gradients, odd)}"
    if by_rank or (not unscaled and 2 * len(scaled) > len(gradients)):
        return (
            "The gradients are read after they have been shrunk, and differ only in size: look at "
            "the clipping, its limit, and whether its norm counts every shard once."
        )
    return ""


def _of_all(evidence: Evidence) -> str:
    if evidence.first.step > 1:
        return (
            "The gradients were right a step earlier, and now nearly all are wrong: look for "
            "gradients that are kept from that step, as without zero_grad."
        )
    if evidence.micro_batches > 1:
        return (
            "Nearly all gradients are wrong, and not by one factor: look at how the micro-batches' "
            "gradients add up, in case one is lost, overwritten or rescaled."
        )
    return (
        "The gradients are wrong from the last layer on: look at the backward pass of the loss, "
        "for a term that is detached or a gradient written by hand."
    )


def _of_some(gradients: Sequence[Seen], wrong: Sequence[Seen]) -> str:
    """`gradients` are in the order of the backward pass."""
    layers = list(dict.fromkeys(each.key.layer for each in wrong))
    start = next(at for at, each in enumerate(gradients) if each is wrong[0])
    later = [each for each in gradients[start:] if each.key.layer != layers[0]]
    if not start or 2 * sum(each.key.layer in layers for each in later) <= len(later):
        return (
            f"The error stays in {listed(layers)}: look at what is done to those gradients alone, "
            "such as a tie between weights, a hook, a scale or a reduction of their own."
        )
    return (
        f"The backward pass is right as far as {gradients[start - 1].key.name}, and wrong from "
        f"{wrong[0].key.name} on: look between them for a detach, a gradient written by hand, or "
        "a collective with the wrong backward."
    )
