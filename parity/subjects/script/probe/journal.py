"""Notes which files a script is about to write, so that the next run need not meet them."""

import contextlib
import functools
import json
import os
import shutil
import stat
import sys
import threading
import uuid
from pathlib import Path
from typing import Any

JOURNAL = "written.journal"
_CACHES = ("__pycache__", ".cache", ".triton", "site-packages")
_SCRATCH = ("torchinductor_", "torchelastic_", "pymp-")


class Journal:
    def __init__(self) -> None:
        self.training = False
        """Whether the first step has begun. What is written from then on may be a checkpoint."""
        self._folder, self._active = Path(), False
        self._busy = threading.local()
        self._left_alone = ["/dev", "/proc", "/sys"]

    def begin(self, folder: Path) -> None:
        homes = (os.environ.get(name) for name in ("HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME"))
        self._left_alone += [str(folder.parent), *filter(None, homes)]
        if not self._active:
            sys.addaudithook(self._audit)
        self._folder, self._active = folder, True

    def watch(self, owner: Any, name: str, position: int, keyword: str) -> None:
        """For a function that writes a file from native code, which Python does not audit."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def noting(*args: Any, **kwargs: Any) -> Any:
            self.note(args[position] if len(args) > position else kwargs.get(keyword))
            return function(*args, **kwargs)

        setattr(owner, name, noting)

    def note(self, target: object) -> None:
        if not self._active or not isinstance(target, str | bytes | os.PathLike):
            return
        if getattr(self._busy, "now", False):
            return
        self._busy.now = True
        try:
            with contextlib.suppress(OSError, ValueError):  # the script will meet it too
                self._note(os.path.abspath(os.fsdecode(target)))
        finally:
            self._busy.now = False

    def _note(self, path: str) -> None:
        parts = Path(path).parts
        below = Path(path).relative_to(Path.cwd()).parts if _inside(path, os.getcwd()) else parts
        if any(part in _CACHES or part.startswith(_SCRATCH) for part in below):
            return
        if any(_inside(path, each) for each in self._left_alone):
            return
        backup = ""
        if os.path.lexists(path):
            if not stat.S_ISREG(os.lstat(path).st_mode):
                return
            backup = shutil.copy2(path, str(self._folder / f"{uuid.uuid4().hex}.backup"))
        with (self._folder / JOURNAL).open("a") as journal:
            journal.write(json.dumps([path, backup, self.training]) + "\n")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            # A log that is only ever added to may be shared with others, and misleads no run.
            if arguments[2] & (os.O_WRONLY | os.O_RDWR) and not arguments[2] & os.O_APPEND:
                self.note(arguments[0])
        elif event in ("os.mkdir", "os.remove") and arguments[-1] in (None, -1):
            self.note(arguments[0])
        elif event in ("os.rename", "os.symlink") and arguments[-1] in (None, -1):
            if event == "os.rename":
                self.note(arguments[0])
            self.note(arguments[1])


def _inside(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)
