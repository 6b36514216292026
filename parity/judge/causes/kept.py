"""Causes of a fault in what outlasts a step: state, replicas and checkpoints."""

from parity.judge.causes.evidence import Evidence


def of_state(evidence: Evidence) -> str:
    if not (own := evidence.own) or own.row.ratio is None:
        return ""
    if own.is_miscounted:
        return (
            "It is off by a whole number, as counts are: look at how often it is advanced, such as "
            "once for each rank or micro-batch, and not once a step."
        )
    if own.key.role == "slot":
        return "The weights moved alike, so compare the optimizers: their betas or their momentum."
    if not evidence.passes("update"):
        return ""
    return (
        "The pass and the weights agree, so look at how this variable is updated: its momentum, "
        "how often, and from which rows."
    )


def of_replicas(evidence: Evidence) -> str:
    if evidence.first.ratio is None:
        return ""
    if not evidence.first.step:
        return (
            "The copies differ before any training: look for a seed that differs by rank, with no "
            "broadcast after it."
        )
    if not any(row.check == "update" for row in evidence.rows):
        return ""
    return (
        "The copies differ after a step: look for something that each rank changes by itself, "
        "with no reduction or broadcast after it."
    )


def of_checkpoint(evidence: Evidence) -> str:
    own, first = evidence.own, evidence.first
    if first.name.endswith("(a step after the reload)"):
        return (
            "All that was compared came back, yet the next step differs: look for state that the "
            "load leaves as it was, such as master weights or a cache."
        )
    if not own or own.is_zero or not first.shape:
        return "It was right when it was saved: look for state that is not saved, or not loaded."
    return (
        "It was right when it was saved, and came back with other values: look at how the ranks' "
        "parts are named and merged on saving, and cut on loading."
    )
