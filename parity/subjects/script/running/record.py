"""`--record`: one side on its own, under whatever launches it."""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from parity.core.errors import UsageError
from parity.subjects.script.files.choosing import Files
from parity.subjects.script.orders import Orders
from parity.subjects.script.recording import Rank, done_path, index_path
from parity.subjects.script.running.command import Commands, Ending
from parity.subjects.script.running.outcome import refusal
from parity.subjects.script.site.sitecustomize import launched_as

_DRAFTS = ".recording"
"""The ranks write here, since the folder itself may hold files that no run must change."""


class NotRecorded(Exception):
    pass


def record(text: str, orders: Orders, timeout: float, files: Files) -> list[Rank]:
    """Returns the ranks that are now in the folder. Other hosts may be writing to the same one."""
    folder = Path(orders.folder)
    drafts = folder.resolve() / _DRAFTS
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_earlier(folder)
        drafts.mkdir(exist_ok=True)
        _remove_earlier(drafts)
    except OSError as error:
        raise UsageError(f"{folder}: the recording can't go there: {error.strerror}") from None
    started, files = time.time(), replace(files, shares_memory=bool(launched_as()))
    try:
        with contextlib.closing(Commands(files, [drafts])) as commands:
            command = commands.get(text, orders := replace(orders, folder=str(drafts)))
            with command.new_files():
                ending = command.run(orders, timeout)
    finally:
        _publish(drafts, folder)
    ranks = [*_ranks_in(drafts), *_ranks_in(folder)]
    recent = [each for each in ranks if each.header.started >= started - 2]
    if problem := _problem(recent, ending, orders.steps, timeout):
        raise NotRecorded(problem)
    return sorted(_ranks_in(folder), key=lambda each: each.rank)


def _problem(ranks: list[Rank], ending: Ending, steps: int, timeout: float) -> str:
    if ending.refused:
        return f"the command {refusal(ending.refused)}"
    if problem := next((each.end.problem for each in ranks if each.end and each.end.problem), ""):
        return f"the command was stopped: {problem}"
    if ending.timed_out:
        text = f"the command was stopped at the timeout of {timeout:g} seconds"
        if ranks and all(each.end for each in ranks) and len(ranks) < ranks[0].header.world_size:
            text += ". The ranks here had finished, so look at the output of the other hosts"
        return text
    if ending.code:
        return f"the command exited with status {ending.code}"
    if not any(each.end for each in ranks):
        taken = min((len(each.steps) for each in ranks), default=0)
        return f"the command ended after {taken} of {steps} optimizer steps"
    return ""


def _ranks_in(folder: Path) -> Iterator[Rank]:
    for path in folder.glob("rank*.jsonl"):
        with contextlib.suppress(UsageError):  # another host has only just opened it, or moved it
            yield Rank(path)


def _publish(drafts: Path, folder: Path) -> None:
    """The marks that ranks are done stay behind, as other hosts may still wait for them."""
    for rank in (each for each in _ranks_in(drafts) if each.end):
        for path in (rank.path.with_suffix(".bin"), rank.path):
            with contextlib.suppress(FileNotFoundError):  # another host's recorder was quicker
                path.rename(folder / path.name)
    with contextlib.suppress(OSError):
        drafts.rmdir()


def _remove_earlier(folder: Path) -> None:
    """Or a command that fails would leave the last recording to be judged in its place.

    No rank of this run has begun, since it can't train before every host's ranks have joined it.
    """
    launched = launched_as()
    found = (re.fullmatch(r"rank(\d+)\.(jsonl|bin|done)", each.name) for each in folder.iterdir())
    ranks = {int(each[1]) for each in found if each}
    doomed = []
    for rank in ranks & {launched[0]} if launched else ranks:
        index = index_path(folder, rank)
        files = [done_path(folder, rank), index.with_suffix(".bin"), index]  # the proof goes last
        is_ours = folder.name == _DRAFTS or _is_an_index(index)
        if not is_ours and (theirs := next(filter(Path.exists, files), None)):
            raise UsageError(f"{theirs} is not from --record, and would be replaced: move it")
        doomed += files
    for path in doomed:
        path.unlink(missing_ok=True)


def _is_an_index(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(32).startswith(b'{"line":"header","format":')
    return False
