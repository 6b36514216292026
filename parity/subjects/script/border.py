"""Where a run stood as it saved, or as it resumed. The probe writes this, so it needs no NumPy."""

from dataclasses import dataclass, field

SKETCHED = 256


@dataclass
class Moment:
    """One at which a checkpoint may have been saved."""

    step: int
    """The last that was taken, or 0."""
    taken: int
    """How many of the steps so far were not skipped."""
    is_over: bool
    """The next step begins, or the script ends. If not, its optimizer has just returned."""
    sketch: list[int]
    """The smallest hashes of the weights' entries, which are the same in any layout."""
    totals: list[int] = field(default_factory=list)
    """For each rank, the sum of all those hashes. It shows a step that moves few entries."""
    schedules: list[tuple[str, int]] = field(default_factory=list)
    """Each scheduler's class, and how far it has come."""
    scaler: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.step}{'+' * self.is_over}"
