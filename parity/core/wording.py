"""The wording and number formats that messages and reports share."""

import math
import re
from collections.abc import Iterable, Sequence

from parity.core.records import Divergence, JobRecord, TensorResult

SYMBOLS = {
    "crash": "‼",
    "timeout": "T",
    "error": "E",
    "fail": "✗",
    "inconclusive": "?",
    "skip": "S",
    "known-failure": "K",
    "not-run": "○",
    "pass": "✓",
}
"""What a cell can be, from worst to best."""

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Control characters, what reverses the direction of text, and what UTF-8 or XML can't hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Drops colour codes, and spells out the characters that a terminal or a parser trips on."""
    text = _COLOUR_CODE.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int | None = None) -> str:
    return shorten(re.sub(r"[\n\t]\s*", " ", printable(text)), limit)


def shorten(text: str, limit: int | None) -> str:
    """Cuts out the middle, since a traceback ends with its cause and an id with its axes."""
    if limit is None or len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {text[-(limit // 2 - 3) :]}"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def percent(share: float) -> str:
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def time_left(seconds: float) -> str:
    return f"about {seconds / 60:.0f} min left" if seconds > 90 else f"about {seconds:.0f} s left"


def divergence(first: Divergence) -> str:
    layer = f" (layer {first.layer})" if first.layer and first.layer not in first.tensor else ""
    when = f"step {first.step}" if first.step else "before the first step"
    return f"{first.check} of {first.tensor}{layer}, {when}"


def reason(result: JobRecord) -> str:
    """Why the job has its status, from whichever field says so."""
    if result.message or not result.first_divergence:
        return result.message
    return f"First divergence: {divergence(result.first_divergence)}."


def compared(result: JobRecord) -> str:
    return distinct(f"{check} {n:,} of {total:,}" for check, (n, total) in result.compared.items())


def magnitude(ratio: float | None) -> float:
    """A sort key in which NaN, which compares with nothing, is the largest."""
    return 0.0 if ratio is None else math.inf if math.isnan(ratio) else ratio


def worst_tensors(tensors: Sequence[TensorResult], limit: int) -> list[TensorResult]:
    """Failures in the order of the run, causes before effects; then the closest of the rest."""

    def rank(tensor: TensorResult) -> tuple[int, float]:
        if tensor.status == "fail":
            return int(tensor.downstream), 0.0
        return 2 if tensor.status == "inconclusive" else 3, -magnitude(tensor.ratio)

    return sorted(tensors, key=rank)[:limit]


def distinct(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def listed(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def to_narrow_down(what: str, command: str) -> str:
    return f"To see whether the fault needs {what}, run: {command}"
