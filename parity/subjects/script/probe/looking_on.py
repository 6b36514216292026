"""Bounds what a script does after its recorded steps, as it evaluates or may undo them."""

import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MOST_STEPS, MOST_SECONDS = 32, 120.0
_LEAVES_THE_PROCESS = ("subprocess.Popen", "os.system", "os.exec")


class LookingOn:
    def __init__(self, folder: Path | None, give_up: Callable[[], None]) -> None:
        """`give_up` ends the run. It may be called from another thread, and is once a rank has
        finished its recording in `folder`."""
        self._folder, self._give_up, self._is_on = folder, give_up, True
        self._deadline = time.monotonic() + MOST_SECONDS
        threading.Thread(target=self._wait, daemon=True).start()
        sys.addaudithook(self._audit)

    def end(self) -> None:
        self._is_on = False

    def _wait(self) -> None:
        """A rank that has finished answers no collective."""
        while self._is_on:
            is_alone = self._folder and any(self._folder.glob("rank*.done"))
            if time.monotonic() > self._deadline or is_alone:
                self._give_up()
            time.sleep(0.5)

    def _audit(self, event: str, args: Any) -> None:
        """The script may reach its end, where it would upload a model that is untrained."""
        connects = event == "socket.connect" and isinstance(args[1], tuple)
        leaves = self._is_on and (connects or event in _LEAVES_THE_PROCESS)
        if leaves and threading.current_thread() is threading.main_thread():
            self._give_up()
