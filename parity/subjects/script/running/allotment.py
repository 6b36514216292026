"""Which devices the two sides of a job run on, and how many GPUs each of them sees."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from parity.core.errors import CaseError, UsageError
from parity.core.wording import count
from parity.subjects.script.launchers.commands import has_launcher, on_ranks
from parity.subjects.script.running.devices import VISIBLE, real_gpus
from parity.subjects.script.running.outcome import NeedsGPUs, Unfinished

_LISTED = re.compile(rf"\b{VISIBLE}=['\"]?(\d+(?:,\d+)*)")
_MOST_RANKS = 64
T = TypeVar("T")


class Allotment:
    """One choice for all the candidates of a reference."""

    def __init__(self, device: str, reference: str, candidates: Sequence[str | Path]) -> None:
        self._asked, self._is_settled = device, False
        self._reference = reference
        self._candidates = [each for each in candidates if isinstance(each, str)]
        self._real = real_gpus() if device in ("auto", "cuda") else 0
        self._reference_sees = 1 if reference in self._candidates else _stated(reference) or 1
        self.note = ""

    def orders_for(self, command: str, is_reference: bool) -> dict[str, Any]:
        """With `auto` among them, a process takes real GPUs if its own torch finds any."""
        needed, device = (
            max([self._reference_sees, *map(self._sees, self._candidates)]),
            self._asked,
        )
        if device == "cuda" and self._real < needed:
            raise CaseError(
                f"--device cuda needs {count(needed, 'GPU')}, and nvidia-smi shows {self._real}. "
                "Leave it out to run on stand-ins, or use --record where there are enough."
            )
        if device == "auto" and 0 < self._real < needed:
            device = "stand-in"
        gpus = self._reference_sees if is_reference else self._sees(command)
        return {"device": device, "gpus": gpus}

    def settle(self, run: Callable[[], T], progress: Callable[[str], None]) -> T:
        """If the reference's first run fails for its devices, it gets one more try on others."""
        if self._is_settled:
            return run()
        self._is_settled, before = True, (self._asked, self._reference_sees)
        try:
            return run()
        except Unfinished as error:
            most = max([2, *map(self._sees, self._candidates)])
            if isinstance(error, NeedsGPUs) and self._asked == "auto":
                self._asked = "cpu"
                note = "Its code for GPUs has no stand-in, so the script was shown no GPU."
            elif error.counted_gpus and self._asked != "cpu" and self._reference_sees < most:
                note = (
                    f"The reference took no step with {count(self._reference_sees, 'GPU')}, so it "
                    f"was shown {most}."
                )
                self._reference_sees = most
            else:
                raise
            progress(note)
            try:
                found = run()
            except (Unfinished, CaseError) as second:
                got_further = self._asked != "cpu" and getattr(second, "status", "") == "crash"
                self._asked, self._reference_sees = before
                raise second if got_further else error from None
            self.note = note
            return found

    def _sees(self, candidate: str) -> int:
        """A script that starts a rank for each GPU must start more than its reference does."""
        least = 2 * self._reference_sees if candidate == self._reference else 1
        return max(_stated(candidate) or 2, least)


def _stated(command: str) -> int:
    """How many ranks its launcher is told to start, or else how many GPUs it names; or 0."""
    try:
        for ranks in range(1, _MOST_RANKS + 1) if has_launcher(command) else ():
            if on_ranks(command, ranks) == command:
                return ranks
    except UsageError:  # it starts several programs
        pass
    return len(listed[1].split(",")) if (listed := _LISTED.search(command)) else 0
