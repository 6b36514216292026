"""Refuses a job that would not fit the disk or the memory, and stops one that fills the disk."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from parity.processes.capacity import memory_limit
from parity.subjects.script.lines import SUMMED, Kind
from parity.subjects.script.recording import Rank, size_of

_RESERVE = 2**26
"""In bytes. A run is stopped when so little is left, before a write of the script's own fails."""
_FLOAT64 = 8
_FOR_LESS_DISK = "Set TMPDIR to a larger disk, or judge fewer layers or steps"


class NoRoom(Exception):
    pass


class Room:
    def __init__(self, folder: Path, widens: bool) -> None:
        """A job with fixed tolerances `widens` nothing to float64."""
        self._folder, self._widens = folder, widens
        self._at_first = self._free()

    def refuse_unless_it_fits(self, survey: Rank, sums: bool) -> None:
        """By the least that a job takes: both sides' gradients and outputs in float64."""
        gradients, outputs = (
            sum(_entries(survey, kind, step) for step in survey.steps)
            for kind in ("gradient", "output")
        )
        weights = sum(map(size_of, survey.tensors("value", 1)))
        entries = gradients + outputs // (SUMMED if sums else 1)
        needed = weights + _FLOAT64 * (1 + self._widens) * entries
        if needed > self._at_first:
            raise NoRoom(
                f"Judging {_said(weights)} of weights takes at least {_said(needed)} of disk, and "
                f"TMPDIR has {_said(self._at_first)} free. {_FOR_LESS_DISK}."
            )
        self.refuse_unless_it_fits_in_memory([survey])

    def refuse_unless_it_fits_in_memory(self, ranks: Sequence[Rank]) -> None:
        """In float64, which a Keras script has no run in."""
        steps = [(each, each.steps[1]) for each in ranks]
        here = [run for run, step in steps if step.devices == ["cpu"] and not step.uncompiled]
        kinds: tuple[Kind, ...] = "value", "gradient", "slot"
        needed = _FLOAT64 * sum(_entries(run, kind, 1) for run in here for kind in kinds)
        if self._widens and needed > (total := memory_limit()):
            raise NoRoom(
                f"In float64, the weights, gradients and optimizer's state take {_said(needed)} of "
                f"memory, and this machine has {_said(total)}. Judge fewer layers"
                f"{' or ranks' * (len(ranks) > 1)}."
            )

    def stop_if_full(self) -> None:
        if self._free() <= min(_RESERVE, self._at_first // 8):
            raise self.full()

    def full(self) -> NoRoom:
        return NoRoom(
            f"The disk is full: TMPDIR had {_said(self._at_first)} free, and that was too little. "
            f"{_FOR_LESS_DISK}."
        )

    def _free(self) -> int:
        return shutil.disk_usage(self._folder).free


def _entries(run: Rank, kind: Kind, step: int) -> int:
    """Large tensors that are the same count once."""
    lines = {each.parts or each.place: each for each in run.tensors(kind, step)}
    return sum(math.prod(each.shape) for each in lines.values())


def _said(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
