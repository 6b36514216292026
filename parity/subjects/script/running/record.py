"""`--record`: one side on its own, under whatever launches it."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from parity.core.errors import UsageError
from parity.subjects.script.orders import Orders
from parity.subjects.script.recording import Rank
from parity.subjects.script.running.command import Command


def record(words: Sequence[str], folder: Path, steps: int, seed: int, timeout: float) -> str:
    """Returns what went wrong, if anything. Other hosts may be writing to the same folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{folder}: the recording can't go there: {error.strerror}") from None
    started, orders = time.time(), Orders(str(folder.absolute()), steps, seed)
    with contextlib.closing(Command(words[0] if len(words) == 1 else words)) as command:
        ending = command.run(orders, timeout)
    ranks = []
    for path in folder.glob("rank*.jsonl"):
        try:
            ranks.append(Rank(path))
        except UsageError:  # left from another run, or only just opened by another host
            continue
    ranks = [each for each in ranks if each.header.started >= started - 2]
    if problem := next((each.end.problem for each in ranks if each.end and each.end.problem), ""):
        return f"the command was stopped: {problem}"
    if ending.timed_out:
        return f"the command was stopped at the timeout of {timeout:g} seconds"
    if ending.code:
        return f"the command exited with status {ending.code}"
    if not any(each.end for each in ranks):
        taken = min((len(each.steps) for each in ranks), default=0)
        return f"the command ended after {taken} of {steps} optimizer steps"
    return ""
