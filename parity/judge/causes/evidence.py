"""What is known of a job's first failure, and of the step in which it lies."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from parity.core.keys import Key
from parity.core.records import Blame, Check, TensorResult
from parity.judge.constants import NEARLY_ALL_TENSORS, SAME_FACTOR


@dataclass(frozen=True)
class Seen:
    """One tensor that was compared."""

    key: Key
    row: TensorResult
    scale: float | None = None
    """If it fails, and is the reference times a factor."""

    @property
    def is_wrong(self) -> bool:
        return self.row.status == "fail"

    @property
    def is_zero(self) -> bool:
        """It is all zeros, and the reference is not."""
        return self.row.cosine is None and self.row.max_rel == 1

    @property
    def is_miscounted(self) -> bool:
        """A single number that is off by a whole number, as a count of steps would be."""
        gap = self.row.max_abs
        return self.is_wrong and not self.row.shape and gap is not None and gap.is_integer()


@dataclass
class Setting:
    """What the subject has seen of how the candidate trains."""

    splits_batch: bool = False
    shrinks_gradients: bool = False
    """The gradients were read only after the reference had shrunk them, as clipping does."""
    weighs_alike: bool = False
    """Unequal numbers of tokens have been ruled out as the cause of a wrong loss."""


@dataclass(frozen=True)
class Evidence:
    first: TensorResult
    rows: Sequence[TensorResult]
    """All of its step."""
    seen: Sequence[Seen]
    """Those of them that are comparisons, in the order of the run."""
    split: Collection[Key]
    """The variables of which ranks hold different parts."""
    blame: Blame | None
    ranks: int
    micro_batches: int
    setting: Setting

    @property
    def own(self) -> Seen | None:
        """None if the first failure is a fact, and no comparison."""
        return next((each for each in self.seen if each.row is self.first), None)

    def of_weights(self, check: Check) -> list[Seen]:
        """Without those that are zero on both sides, which agree whatever the fault."""
        found = (each for each in self.seen if (each.key.check, each.key.role) == (check, "weight"))
        return [each for each in found if each.is_wrong or not _is_blank(each.row)]

    def copies_agree(self, key: Key) -> bool | None:
        """Of a gradient, before or after clipping. None if no copies were compared."""
        name = key.under("replicas", key.check).name
        found = (row for row in self.rows if (row.check, row.name) == ("replicas", name))
        return next((row.status == "pass" for row in found), None)

    def fails(self, check: Check) -> bool:
        return any(row.check == check and row.status == "fail" for row in self.rows)

    def passes(self, check: Check) -> bool:
        return {row.status for row in self.rows if row.check == check} == {"pass"}


def usual_factor(tensors: Sequence[Seen]) -> tuple[float | None, list[Seen]]:
    """The median of their factors, and those that have it."""
    scales = sorted(each.scale for each in tensors if each.scale)
    if not scales:
        return None, []
    middle = scales[len(scales) // 2]
    limit = SAME_FACTOR * abs(middle - 1)
    return middle, [each for each in tensors if each.scale and abs(each.scale - middle) <= limit]


def common_factor(tensors: Sequence[Seen]) -> float | None:
    """The factor by which all are wrong. A few may hide it, or lose it in their rounding."""
    factor, alike = usual_factor(tensors)
    return factor if len(alike) >= NEARLY_ALL_TENSORS * len(tensors) else None


def _is_blank(row: TensorResult) -> bool:
    """Only a tensor that passed by its bits has no norm."""
    return row.norm is not None and (row.cosine is None or row.note == "truly zero")
