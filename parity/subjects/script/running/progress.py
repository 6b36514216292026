"""Tells which run is under way, which step it has reached, and about how long the job has left."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path

from parity.subjects.script.recording import index_path

Progress = Callable[[str], None]

EVERY = 15.0
"""In seconds."""
_TIMES_THE_FIRST_RUNS = 4.0
"""A job that passes takes about so many times as long as the first run of each side."""


class Clock:
    """Of one job."""

    def __init__(self, tell: Progress) -> None:
        self._tell, self._firsts = tell, dict[str, float]()
        self._started = self._told = self._run_began = time.monotonic()

    def say(self, text: str) -> None:
        self._told = time.monotonic()
        left = _TIMES_THE_FIRST_RUNS * sum(self._firsts.values()) - (self._told - self._started)
        if len(self._firsts) > 1 and left > 2 * EVERY:
            text += f" (about {f'{left / 60:.0f} min' if left > 90 else f'{left:.0f} s'} left)"
        self._tell(text)

    def run_begins(self) -> None:
        self._run_began = time.monotonic()

    def run_ends(self, side: str) -> None:
        self._firsts.setdefault(side, time.monotonic() - self._run_began)

    def tick(self, folder: Path, steps: int) -> None:
        """While a run is under way."""
        if time.monotonic() - self._told < EVERY:
            return
        step = 0
        with contextlib.suppress(FileNotFoundError):
            step = max(
                map(int, re.findall(r'"step":(\d+)', index_path(folder, 0).read_text())), default=0
            )
        self.say(f"  at step {min(step, steps)} of {steps}" if step else "  still setting up")
