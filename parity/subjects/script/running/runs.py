"""The runs of one job, each in a folder of its own, one after the other."""

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parity.core.errors import CaseError
from parity.subjects.script.orders import Orders
from parity.subjects.script.recording import Rank
from parity.subjects.script.request import Script
from parity.subjects.script.running.command import Command
from parity.subjects.script.running.outcome import recorded
from parity.subjects.script.running.written import Written

Progress = Callable[[str], None]


class Commands(dict[tuple[str, int], Command]):
    """By text and seed. Jobs that share one need not start their commands again."""

    def __missing__(self, key: tuple[str, int]) -> Command:
        return self.setdefault(key, Command(key[0]))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for each in self.values():
                stack.callback(each.close)


class Runs:
    def __init__(
        self, script: Script, scratch: Path, commands: Commands, progress: Progress
    ) -> None:
        self._script, self._scratch, self._commands = script, scratch, commands
        self._numbers = itertools.count(1)
        self.progress = progress
        self.written = Written(scratch / "aside")

    def folder(self) -> Path:
        (folder := self._scratch / str(next(self._numbers))).mkdir()
        return folder

    def candidate(self, purpose: str = "", **orders: Any) -> list[Rank]:
        return self._run("The candidate", str(self._script.candidate), purpose, orders)

    def reference(self, purpose: str = "", **orders: Any) -> Rank:
        orders["reference"] = True
        first, *others = self._run("The reference", self._script.reference, purpose, orders)
        if others:
            raise CaseError(f"The reference must be one process, and is {len(others) + 1} ranks.")
        return first

    def _run(self, side: str, text: str, purpose: str, given: dict[str, Any]) -> list[Rank]:
        script, folder = self._script, self.folder()
        self.progress(f"Running {side.lower()}{f', {purpose}' * bool(purpose)}")
        fields: dict[str, Any] = {
            "steps": script.steps,
            "seed": script.seed,
            "supervisor": os.getpid(),
        }
        orders = Orders(str(folder), **fields | given)
        try:
            ending = self._commands[text, orders.seed].run(orders, script.timeout)
            return recorded(side, folder, ending, orders.steps, script.timeout)
        finally:
            self.written.undo(folder)
