"""What a job leaves off the disk, and when it frees what is there.

Nothing is left unjudged for it. If a tensor is needed after all, reading it raises `NotKept`, and
the job starts over and keeps it.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from parity.subjects.script.lines import SUMMED, Kind, Tensor
from parity.subjects.script.matching.placement import Placement
from parity.subjects.script.matching.same_bits import same_steps
from parity.subjects.script.recording import Rank, size_of

LARGE = 2**25
"""In bytes, of one step's outputs or gradients."""
AFTER_THE_START: dict[str, Any] = {
    "left_out": ("value", "output", "unclipped", "gradient", "reduced", "slot")
}
"""The orders of a run that only shows what the script is like."""
AFTER_THE_PASS: dict[str, Any] = {"left_out": ("value", "start", "slot")}
"""Those of a run that only shows how the forward and backward passes round."""
OF_SUMS = (
    f"The layers' outputs are large, so each {SUMMED} neighbours on the last axis were compared as "
    "one weighted sum. The figures and positions under `forward` are those of the sums."
)


def is_large(run: Rank, kind: Kind) -> bool:
    return sum(map(size_of, run.tensors(kind, 1))) > LARGE


def is_past_the_start(line: Tensor) -> bool:
    return line.kind not in ("input", "sources") and (line.kind, line.step) != ("value", 1)


@dataclass(frozen=True)
class Steady:
    """The variables whose every update is the same on both sides, to the bit, by their ids.

    The names of their parts show that again in float64, so no run has to keep them.
    """

    reference: Sequence[int] = ()
    candidate: Sequence[int] = ()

    @classmethod
    def of(cls, placement: Placement, base: Rank) -> "Steady":
        def is_steady(name: str) -> bool:
            steps = (same_steps(placement, placement.wholes[name], base, n) for n in base.steps)
            return all(each and all(each.values()) for each in steps)

        names = {each.name for each in placement.placed if each.trained and is_steady(each.name)}
        holds: dict[int, set[str]] = defaultdict(set)  # an id may mean another one on another rank
        for shard, cuts in placement.cuts.items():
            holds[shard.variable.id] |= cuts.keys()
        theirs = [key for key, held in holds.items() if held <= names]
        names = {name for key in theirs for name in holds[key]}
        return cls([placement.wholes[each].variables[0] for each in sorted(names)], theirs)


def without_updates_of(variables: Sequence[int]) -> dict[str, Any]:
    return AFTER_THE_PASS | {"left_out_of": variables} if variables else {}


def is_last_result(variables: Container[int], steps: int, line: Tensor) -> bool:
    """What no run of the reference is given."""
    return line.of in variables and (line.kind == "slot" or line.step > steps)
