"""Takes back what a run wrote, so that the next does not resume from its checkpoint.

Only paths in the run's own journal are touched, and a folder only once it is empty.
"""

import contextlib
import json
import os
import shutil
from pathlib import Path

from parity.subjects.script.probe.journal import JOURNAL


class Written:
    def __init__(self, aside: Path) -> None:
        self._aside = aside
        self._early: dict[str, Path | None] = {}
        """What was made before training began, and where it waits. A folder waits nowhere."""
        self.dropped: dict[str, None] = {}

    def undo(self, run: Path) -> None:
        first: dict[str, tuple[str, bool]] = {}
        with contextlib.suppress(FileNotFoundError):
            for line in (run / JOURNAL).read_text().split("\n")[:-1]:
                path, backup, training = json.loads(line)
                first.setdefault(path, (backup, training))
        for path in sorted(first, reverse=True):  # a folder's content comes before it
            with contextlib.suppress(OSError):
                self._undo(path, *first[path])

    def put_back(self) -> None:
        """After the last run: logs, settings and downloads, as one run would have left them."""
        for path, kept in sorted(self._early.items()):
            with contextlib.suppress(OSError):
                if kept is None:
                    os.mkdir(path)
                elif not os.path.lexists(path):
                    shutil.move(kept, path)

    def _undo(self, path: str, backup: str, training: bool) -> None:
        if backup:
            shutil.move(backup, path)
        elif os.path.isdir(path) and not os.path.islink(path):
            os.rmdir(path)
            if not training:
                self._early.setdefault(path, None)
        elif training:
            os.remove(path)
        else:
            self._aside.mkdir(exist_ok=True)
            kept = self._early.get(path) or self._aside / str(len(self._early))
            self._early[path] = Path(shutil.move(path, kept))
        if training and not os.path.isdir(path):
            self.dropped[path] = None
