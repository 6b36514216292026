"""The supervisor's side of `probe/template.py`: the processes that serve a command's next runs."""

import contextlib
import time
from pathlib import Path

import psutil

from parity.subjects.script.files.view import View
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.template import EXIT, tell
from parity.subjects.script.running.processes import is_alive

_WAIT_FOR_ALL = 20.0
"""In seconds, after the first rank's offer."""


class Templates:
    """Of one start of a command."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[psutil.Process] = []
        self.taken_at = 0.0
        self._answered = self._runs = 0
        self._waiting_since: float | None = None

    @property
    def can_serve(self) -> bool:
        return bool(self.processes) and all(map(is_alive, self.processes))

    def answer(self, view: View) -> None:
        """An offer, if one is waiting. What a template has written would be lost to later runs."""
        found = self.folder.glob(f"{self._answered}.*.offer")
        if not (sizes := {int(each.name.split(".")[1]): int(each.read_text()) for each in found}):
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        is_late = time.monotonic() - self._waiting_since > _WAIT_FOR_ALL
        if len(sizes) < min(sizes.values()) and not is_late:
            return
        is_taken = set(sizes.values()) == {len(sizes)} and not view.is_changed()
        if is_taken:
            with contextlib.suppress(psutil.Error):  # one has ended, and the launcher will say so
                self.processes, self.taken_at = [*map(psutil.Process, sizes)], time.time()
        tell(self.folder / f"{self._answered}.answer", "serve" * is_taken)
        self._answered, self._waiting_since = self._answered + 1, None

    def order(self, orders: Orders) -> None:
        self._runs += 1
        tell(self.folder / f"{self._runs}.orders", orders.encoded())

    def exit_status(self, folder: Path) -> int | None:
        """Of the run in that folder: the first that is not 0, or 0 once all copies have ended."""
        paths = (folder / f"{each.pid}.{EXIT}" for each in self.processes)
        found = [int(p.read_text()) for p in sorted(filter(Path.exists, paths), key=_time_of)]
        is_over = bool(found) and len(found) == len(self.processes)
        return next(filter(None, found), 0 if is_over else None)


def _time_of(path: Path) -> int:
    return path.stat().st_mtime_ns
