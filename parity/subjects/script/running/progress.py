"""Tells which run is under way, which step it has reached, and about how long the job has left."""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path

from parity.core.wording import time_left
from parity.subjects.script.recording import index_path

Progress = Callable[[str], None]

EVERY = 15.0
"""In seconds."""
_TIMES_THE_FIRST_RUNS = 4.0
"""After the first run of each side, a job that passes takes about so many times as long again."""


class Clock:
    """Of one job."""

    def __init__(self, tell: Progress) -> None:
        self._tell, self._firsts = tell, dict[str, float]()
        self._told, self._end = time.monotonic(), 0.0

    def say(self, text: str) -> None:
        self._told = time.monotonic()
        if (left := self._end - self._told) > EVERY:
            text += f" ({time_left(left)})"
        self._tell(text)

    def has_run(self, side: str, seconds: float) -> None:
        """`seconds` are those that its next runs will take again."""
        if side not in self._firsts:
            self._firsts[side] = seconds
            if len(self._firsts) > 1:
                self._end = time.monotonic() + _TIMES_THE_FIRST_RUNS * sum(self._firsts.values())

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
