"""The only ways in which a difference, or a comparison that was not made, may pass.

Each names the check that would show a fault in what it lets through. Unless that check passes, the
one with the waiver is inconclusive. docs/verdict.md has the same table.
"""

from dataclasses import dataclass

from parity.core.records import Check


@dataclass(frozen=True)
class Waiver:
    name: str
    covered_by: Check | None
    """None only where the user has asked for it."""
    reason: str
    """It follows the tensors' names in a note."""
    is_judged: bool = False
    """The tensor is compared all the same, but more leniently."""


DRAWN = Waiver(
    "drawn at random",
    "forward",
    "the sides draw other values from one distribution, so the reference was given the candidate's",
    is_judged=True,
)
UNTRAINED = Waiver("untrained variable", "forward", "it is untrained, and not found on the ranks")
UNSEEN_DATA = Waiver("unseen data", "gradient", "the sides give no module inputs of one kind")
OTHER_ENCODING = Waiver("other encoding", "gradient", "it differs, but the gradients are right")
UNSEEN_OUTPUT = Waiver("unseen output", "loss", "only one side shows it in a known layout")
PARTIAL_SUM = Waiver("partial sum", "loss", "the ranks hold partial sums that add up to it")
OTHER_MEANING = Waiver(
    "other meaning",
    "gradient",
    "it differs although what follows from it is right, so the candidate orders its micro-batches "
    "or divides the work between its layers in another way",
)
UNSEEN_LOSS = Waiver("unseen loss", "gradient", "no rank calls backward on a lone number")
LOSS_DIVISOR = Waiver(
    "loss divisor",
    "gradient",
    "it is judged up to a count, by which a side may divide later",
    is_judged=True,
)
UNSEEN_INPUT = Waiver("unseen input gradient", "update", "the candidate does not show it")
SKIPPED_STEP = Waiver("skipped step", "update", "loss scaling skips the step")
REDUCED_LATER = Waiver(
    "reduced in the optimizer",
    "update",
    "the optimizer reduces gradients itself, so the ranks' sum or mean is judged",
    is_judged=True,
)
UNSEEN_SLOT = Waiver(
    "unseen slot", "update", "the candidate's optimizer keeps no such slot in a known layout"
)
ROUNDED_AWAY = Waiver(
    "update rounded away",
    "gradient",
    "the update is mostly rounding, but the optimizer's settings and the new weights are the "
    "reference's",
    is_judged=True,
)
REPEATED_ROWS = Waiver(
    "repeated rows", "metric", "evaluation repeats some to even out the ranks", is_judged=True
)
QUANTISED = Waiver("quantised", "forward", "the candidate holds it in another form, by --dtype")
ROUNDS_WORSE = Waiver(
    "rounds worse",
    "precision",
    "it is the same maths in float64, by a formula that rounds a few times worse",
    is_judged=True,
)
OTHER_MESH = Waiver(
    "wrong on another mesh",
    "checkpoint",
    "the sharded module gives wrong results there, so the checkpoint was reloaded elsewhere",
)
IGNORED = Waiver("ignored", None, "the case says ignore=")

ALL = [each for each in list(globals().values()) if isinstance(each, Waiver)]
