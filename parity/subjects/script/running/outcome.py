"""Says why a run has no recording to judge."""

import contextlib
import re
import signal
from collections.abc import Sequence
from pathlib import Path

from parity.core.frames import own_frame
from parity.core.records import Status
from parity.core.wording import count, one_line, printable
from parity.subjects.script.files.view import View
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.process import PRINTED_BEFORE
from parity.subjects.script.probe.template import LOG
from parity.subjects.script.recording import Rank, all_done, ranks_in
from parity.subjects.script.running import gpu_only
from parity.subjects.script.running.command import Ending, must_exit

_LINES, _FRAMES = 30, 12
_PROBE = str(Path(__file__).parent.parent / "probe")
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?((?:\w+\.)*\w*(?:Error|Exception)\b.*)$", re.MULTILINE)
_ECHOES = (
    "ChildFailedError",
    "Connection closed by peer",
    "Connection reset",
    "SignalException",
    "ProcessRaisedException",
)
_RECORD = (
    "With GPUs elsewhere, run `parity script --record DIR -- COMMAND` there, and give DIR as "
    "--candidate: only the reference then has to run, on one device."
)


class Unfinished(Exception):
    counted_gpus = False
    """The script asked how many GPUs there are, and then ended with no step."""
    only_infers = False
    """The script called a module, and ended with no optimizer and no backward pass."""

    def __init__(self, status: Status, message: str, details: str = "", taken: int = 0) -> None:
        """`taken` is the number of steps that it got through."""
        super().__init__(message)
        self.status, self.details, self.taken = status, details, taken


class NeedsGPUs(Unfinished):
    """It asked for what only a real GPU can do."""


def recorded(side: str, orders: Orders, ending: Ending, timeout: float, view: View) -> list[Rank]:
    """Every rank's recording, or else `Unfinished`. `side` is the subject of its sentence."""
    folder, steps = Path(orders.folder), orders.steps
    ranks = ranks_in(folder)
    problems = [each.end.problem for each in ranks if each.end and each.end.problem]
    twice = (folder / "twice.mark").exists()
    taken = min((len(each.steps) for each in ranks), default=0)
    # A forked rank that ends right after its last step has no chance to say that it is done.
    ended_there = ending.code == 0 and taken == steps and len(ranks) == ranks[0].header.world_size
    ended_there = ended_there and not any(s.skipped for each in ranks for s in each.steps.values())
    is_done = all_done(folder) and (ending.code == 0 or not must_exit(orders))
    if (is_done or ended_there) and not (problems or twice or ending.refused):
        for each in ranks if orders.goes_on else ():
            each.printed = _printed(folder, each.rank)
        return ranks
    status: Status = "error"
    if ending.code and not ending.timed_out:  # a launcher ends the other ranks wherever they are
        taken = max((len(each.steps) for each in ranks), default=0)
    after = f"after {taken} of {count(steps, 'step')}" if taken else "before its first step"
    after = "before its end" if orders.runs_to_its_end else after
    logs, remark = _logs(folder, view), ""
    if ending.refused:
        cause = refusal(ending.refused)
    elif twice:
        cause = (
            "has several processes that train as the same rank: they must join a process group, "
            "or have RANK and WORLD_SIZE"
        )
    elif problems:
        cause = f"was stopped: {problems[0]}"
    elif ending.timed_out:
        status = "timeout"
        cause = f"was stopped at the timeout of {timeout:g} seconds, {after}{_waiting(ranks)}"
    elif ending.code and (lack := _lack_of_gpus(folder, logs)):
        raise NeedsGPUs("error", f"{side} {lack}", "\n\n".join(_ends_of_logs(logs)), taken)
    elif ending.code:
        status, cause = "crash", f"{_exit(ending.code)} {after}{_exception(logs)}"
        remark = view.explain("\n".join(_ends_of_logs(logs)))
    elif taken:
        cause = f"ended {after}: give it more data or epochs, or pass --steps {taken}"
    else:
        cause = f"ended with no optimizer step{_waiting(ranks)}: {_why_no_step(folder, ranks)}"
    details = "\n\n".join([*_ends_of_logs(logs), *_stacks(folder)])
    error = Unfinished(status, f"{side} {cause}. {remark}".rstrip(), details, taken)
    has_ended = ending.code is not None and not taken
    error.counted_gpus = has_ended and (folder / "counted.mark").exists()
    error.only_infers = ending.code == 0 and not taken and (folder / "infers.mark").exists()
    raise error


def _printed(folder: Path, rank: int) -> str:
    """Once training had begun."""
    log = next(filter(Path.exists, (folder / f"rank{rank}.log", folder / LOG)))
    before = folder / f"{log.stat().st_ino}.{PRINTED_BEFORE}"
    return log.read_bytes()[int(before.read_text()) if before.exists() else 0 :].decode(
        errors="replace"
    )


def refusal(reason: str) -> str:
    return f"was stopped before it could {printable(reason)}"


def _exit(code: int) -> str:
    number = -code if code < 0 else code - 128  # the shell's way to tell of a signal
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(number).name}"
    return f"exited with status {code}"


def _waiting(ranks: Sequence[Rank]) -> str:
    size = ranks[0].header.world_size if ranks else 0
    done = {each.rank for each in ranks if each.end}
    late = ", ".join(str(rank) for rank in range(size) if rank not in done)
    return f" (rank {late} had not finished)" if done and late else ""


def _why_no_step(folder: Path, ranks: Sequence[Rank]) -> str:
    is_probed = (folder / "probed.mark").exists()
    if not is_probed and (folder / "other-jax.mark").exists():
        return "a jax script can be watched only with jax 0.10"
    if not is_probed:
        return (
            "none of its processes was seen to import torch, keras or optax. It must be Python, "
            "must keep PYTHONPATH, and must not run with -E, -I or -S"
        )
    if (folder / "keras.mark").exists() and not ranks:
        return "of Keras' ways to train, only fit and train_on_batch can be watched"
    if (folder / "optax.mark").exists() and not ranks:
        return (
            "on jax a step is jax.grad, an optax optimizer's update and apply_updates; on torch, a "
            "backward pass and then a change to the weights"
        )
    return (
        "a step is a backward pass, and then an optimizer's step or a change to a module's weights"
    )


def _logs(folder: Path, view: View) -> dict[str, str]:
    ranks = sorted(folder.glob("rank*.log"), key=lambda each: int(each.stem[4:]))
    found = {}
    for path in [*ranks, folder / LOG]:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**16))
            name = f"rank {path.stem[4:]}" if path in ranks else "the command"
            text = file.read().decode(errors="replace").replace(str(view.tree), "")
            found[name] = printable(text).rstrip()
    return found


def _first_exception(logs: dict[str, str]) -> tuple[str, str] | None:
    """The first rank that has its own, and not only the loss of a peer, with its last one."""
    for name, text in logs.items():
        own = [each for each in _EXCEPTION.findall(text) if not any(e in each for e in _ECHOES)]
        if own:
            # A launcher reports its child's end after the child's own exception.
            return name, min(own[::-1], key=lambda each: "CalledProcessError" in each)
    return None


def _exception(logs: dict[str, str]) -> str:
    if not (found := _first_exception(logs)):
        return ""
    name, exception = found
    return f": {one_line(exception, 300).rstrip('.')}{f' (on {name})' * ('rank' in name)}"


def _lack_of_gpus(folder: Path, logs: dict[str, str]) -> str:
    found = _first_exception(logs)
    if not found or not (needed := gpu_only.needed(found[1], logs[found[0]])):
        return ""
    if (folder / "hidden-gpus.mark").exists():
        return f"needs {needed}, and under --device cpu nothing is stood in for. {_RECORD}"
    if (folder / "stand-in.mark").exists():
        return (
            f"needs {needed}, for which there is no stand-in. Turn that off if the script has a "
            f"way, or try --device cpu if it can do without GPUs. {_RECORD}"
        )
    return ""


def _ends_of_logs(logs: dict[str, str]) -> list[str]:
    ends = {name: _end_of(text) for name, text in logs.items()}
    return [f"The end of the output of {name}:\n{end or '(none)'}" for name, end in ends.items()]


def _end_of(log: str) -> str:
    """Its last lines, after the user's own frame if a long traceback has pushed that out."""
    end, own = "\n".join(log.splitlines()[-_LINES:]), own_frame(log)
    return f"{own.text}\n...\n{end}" if own and own.text not in end else end


def _stacks(folder: Path) -> list[str]:
    """Of the ranks at a timeout, without the probe's own frames. A launcher's says nothing."""
    ranks = {each.stem: f"rank {each.read_text()}" for each in folder.glob("*.rank")}
    found = []
    for path in folder.glob("*.stack"):
        frames = [each for each in path.read_text().splitlines()[1:] if _PROBE not in each]
        if frames and (path.stem in ranks or not ranks):
            title = f"Where {ranks.get(path.stem, 'it')} was, innermost first:"
            kept, own = frames[:_FRAMES], own_frame("\n".join(frames))
            if own and own.text not in kept:
                kept += ["  ...", own.text]
            found.append("\n".join([title, *kept]))
    return sorted(found)
