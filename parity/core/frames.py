"""Tells the user's frames from those of parity and other libraries, in a traceback or a stack.

It goes by the paths alone, since the text may come from another machine.
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_TRACEBACK = "Traceback (most recent call last):"
# A traceback has a comma after the line's number, and the source below it. A stack, as faulthandler
# prints it, has neither. torch begins each line with the rank.
_FRAME = re.compile(
    r'^(?P<indent>(?:\[rank\d+\]: )? *)File "(?P<path>[^"\n]+)", line (?P<line>\d+)(?P<comma>,?) '
    r'in (?P<function>.*)(?P<below>(?:\n(?P=indent) (?! *File ").*)*)\n?',
    re.MULTILINE,
)
_LIBRARY = re.compile(
    r"^<|/(?:site|dist)-packages/|/lib(?:64)?/python\d|/bin/[^/.]+$|/tensor_parallel_keras/"
)
_IN_PARITY = re.compile(r"/parity(?=/([^/]+))")


@dataclass(frozen=True)
class Frame:
    path: str
    line: int
    function: str
    source: str
    """Empty in a stack."""
    text: str
    """As it was printed."""


def own_frame(text: str) -> Frame | None:
    """The user's innermost frame in the last traceback, or in a stack."""
    own = [each for each in _FRAME.finditer(text.rpartition(_TRACEBACK)[2]) if is_own(each["path"])]
    if not own:
        return None
    found = own[-1] if own[0]["comma"] else own[0]  # a stack has the innermost first
    source = found["below"].removeprefix(f"\n{found['indent']}").partition("\n")[0].strip()
    return Frame(found["path"], int(found["line"]), found["function"], source, found[0].rstrip())


def library_runs(text: str) -> list[tuple[str, int]]:
    """The text in parts, each with the number of libraries' frames that it consists of, or 0."""
    spans: list[tuple[int, int, int]] = []
    for frame in (each for each in _FRAME.finditer(text) if not is_own(each["path"])):
        start, frames = frame.start(), 1
        if spans and spans[-1][1] == start:
            start, _, earlier = spans.pop()
            frames += earlier
        spans.append((start, frame.end(), frames))
    parts, done = [], 0
    for start, end, frames in spans:
        parts += [(text[done:start], 0), (text[start:end], frames)]
        done = end
    return [part for part in [*parts, (text[done:], 0)] if part[0]]


def is_own(path: str) -> bool:
    # The user may have a folder named parity too, but not with our modules in it.
    is_ours = not _our_modules().isdisjoint(_IN_PARITY.findall(path))
    return not (is_ours or _LIBRARY.search(path))


@cache
def _our_modules() -> frozenset[str]:
    return frozenset(each.name for each in Path(__file__).parents[1].iterdir())
