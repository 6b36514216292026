"""Takes a job's `details` apart by process, and puts the one that is to blame first."""

import re
from dataclasses import asdict
from typing import Any, TypedDict

from parity.core.frames import library_runs, own_frame

_TITLE = re.compile(
    r"^(?:--- (.+) ---|The end of the output of (.+):|Where (.+) was, (innermost) first:)$",
    re.MULTILINE,
)
_STACK = "Stack (most recent call first):\n"
_RANK = re.compile(r"rank \d+")
_COLLECTIVE = re.compile(r"/torch/distributed/")
# An operator or a backward pass may run collectives in C++, where the stack does not reach.
_OPAQUE = re.compile(r"/torch/(_ops|autograd/graph)\.py")
_STATES = ("hung", "unsure", "waiting", "")


class Log(TypedDict):
    process: str
    """Empty for text that belongs to no one process, such as a traceback."""
    stack: str
    """Where it was when the time ran out, innermost first."""
    output: str
    state: str
    """Of a rank that has a stack: one of `_STATES`."""


def for_the_page(details: str, message: str) -> list[dict[str, Any]]:
    """Each `Log` with the user's own `frame`, and its texts in the parts that can be folded."""
    logs = by_process(details, message)
    frames = [own_frame(log["stack"] or log["output"]) for log in logs]

    def parts(text: str) -> list[tuple[str, int]]:
        # With no frame of the user's, those of the libraries are all that there is to go by.
        return library_runs(text) if any(frames) or not text else [(text, 0)]

    return [
        {
            **log,
            "stack": parts(log["stack"]),
            "output": parts(log["output"]),
            "frame": frame and asdict(frame),
        }
        for log, frame in zip(logs, frames, strict=True)
    ]


def by_process(details: str, message: str = "") -> list[Log]:
    """The job's `message` names the rank that raised. Its peers have only lost a connection."""
    titles = list(_TITLE.finditer(details))
    ends = [*(title.start() for title in titles), len(details)]
    stacks: dict[str, str] = {}
    outputs = {"": details[: ends[0]]}
    for title, end in zip(titles, ends[1:], strict=True):
        process, text = title[1] or title[2] or title[3], details[title.end() : end]
        if title[4]:
            text, stacks[process] = "", text
        elif _STACK in text:
            text, _, stacks[process] = text.rpartition(_STACK)
        outputs[process] = outputs.get(process, "") + text
    logs = [
        Log(
            process=process,
            stack=stacks.get(process, "").strip("\n"),
            output=output.strip("\n"),
            state=_state(stacks.get(process, "")) if _RANK.fullmatch(process) else "",
        )
        for process, output in outputs.items()
        if process or output.strip()
    ]
    named = _RANK.findall(message)
    return sorted(logs, key=lambda log: (_STATES.index(log["state"]), log["process"] not in named))


def _state(stack: str) -> str:
    """A rank that is in a collective waits for its peers, so one that is elsewhere is the cause."""
    if not (innermost := stack.strip().partition("\n")[0]):
        return ""
    if _COLLECTIVE.search(innermost):
        return "waiting"
    return "unsure" if _OPAQUE.search(innermost) else "hung"
