"""What the two ways of giving a run its own files have in common."""

import json
import os
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.core.errors import CaseError
from parity.core.wording import one_line
from parity.processes.scratch import remove_trees
from parity.subjects.script.files import inside
from parity.subjects.script.files.caches import compiler_caches


@dataclass(frozen=True)
class Launch:
    words: list[str]
    env: dict[str, str]
    cwd: Path | None = None


class View(ABC):
    """One command's files. Whatever a run writes to /a/b lands in `tree`/a/b."""

    def __init__(self, folder: Path, writable: Sequence[Path], shares_memory: bool = False) -> None:
        """`writable` are the real folders that runs may change. With `shares_memory`, the command
        meets ranks that have other views in /dev/shm."""
        self._shares_memory = shares_memory
        self.folder, self.writable, self.tree = folder, writable, folder / "tree"
        self._begun, self._mark = folder / "begun", self.tree / inside.REFUSED
        self.tree.mkdir(parents=True)

    @abstractmethod
    def lay_out(self) -> None:
        """Fill the empty tree for the next run."""

    @abstractmethod
    def make_folder(self, real: Path) -> None:
        """Give the tree a folder of its own at this path, which has no link in it."""

    @abstractmethod
    def launch(self, words: Sequence[str], env: dict[str, str]) -> Launch:
        """How to start a command in the tree that has been laid out."""

    @abstractmethod
    def renew(self, process: int) -> None:
        """Show the tree that has been laid out to a process that was launched in an earlier one."""

    @abstractmethod
    def explain(self, output: str) -> str:
        """A sentence for a crash with this output, if the view may be its cause."""

    def private(self, real: Path) -> Path:
        return self.tree / real.relative_to("/")

    def copy_to(self, folder: Path) -> None:
        """The tree as a run has left it, with what marks the files that the run removed."""
        _copy(self.tree, folder)

    def lay_out_from(self, folder: Path) -> None:
        """In place of `lay_out`. The copy is of this view, since a clone has its own path in it."""
        _copy(folder, self.tree)
        self._begun.touch()

    def discard(self) -> None:
        remove_trees(list(self.tree.iterdir()))

    def refused(self) -> str:
        """What the run was about to do when it was stopped, if it was."""
        return os.fsdecode(self._mark.readlink()) if self._mark.is_symlink() else ""

    def begun_at(self) -> int:
        """In nanoseconds, by the clock of the files. What changed later is the command's doing."""
        return self._begun.stat().st_ctime_ns

    def is_changed(self) -> bool:
        """Since the launch. Python tries out the temporary folder, and torchrun makes empty
        folders there: that alone is no change."""
        since = self.begun_at()
        temporary = str(self.private(Path(tempfile.gettempdir()).resolve()))
        return any(
            each.stat(follow_symlinks=False).st_ctime_ns > since
            for each in entries_under(self.tree)
            if each.path != temporary
            and not (each.path.startswith(f"{temporary}/torchelastic_") and each.is_dir())
        )

    def _environment(self, env: dict[str, str], **guard: Any) -> dict[str, str]:
        settings = {"begun": time.time_ns(), "guard": guard, "writable": [*map(str, self.writable)]}
        settings["mark"] = str(self._mark) if guard else f"/{inside.REFUSED}"
        return (
            env
            | compiler_caches()
            | {
                inside.VARIABLE: json.dumps(settings),
                "PYTHONDONTWRITEBYTECODE": "1",  # it would be thrown away
            }
        )


def _copy(source: Path, target: Path) -> None:
    """No link is followed. An overlay's marks are devices and attributes, which `cp` keeps."""
    done = subprocess.run(["cp", "-a", f"{source}/.", target], capture_output=True, check=False)
    if done.returncode:
        said = one_line(done.stderr.decode(errors="replace").strip(), 200)
        raise CaseError(f"The files that the candidate has written could not be copied: {said}.")


def helper(name: str, **plan: Any) -> list[str]:
    """The words that run one of this folder's programs, which need only the standard library."""
    program = str(Path(__file__).with_name(name))
    return [sys.executable, "-I", "-S", program, json.dumps(plan, default=str)]


def entries_under(
    folder: Path, enters: Callable[[os.DirEntry[str]], bool] = lambda entry: True
) -> Iterator[os.DirEntry[str]]:
    """The nearest first. No link is followed, and a folder that can't be read counts as empty."""
    waiting = deque([str(folder)])
    while waiting:
        try:
            with os.scandir(waiting.popleft()) as entries:
                for each in entries:
                    yield each
                    if each.is_dir(follow_symlinks=False) and enters(each):
                        waiting.append(each.path)
        except OSError:
            continue
