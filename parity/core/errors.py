"""The errors that carry a message for the user, and so need no traceback."""

import contextlib
import re
from collections.abc import Iterator

from parity.core.versions import moved_name

_IN_REFERENCE = "This was raised by the reference, with no sharding."


class UsageError(ValueError):
    """Bad usage or a bad input file: exit status 2."""


class CaseError(Exception):
    """A case can't be judged as it stands: the job's status is `error`."""


class Skip(Exception):
    """This machine can't run the job: its status is `skip`."""


@contextlib.contextmanager
def in_reference() -> Iterator[None]:
    """So that nobody looks for the cause of an exception in the sharded model."""
    try:
        yield
    except Exception as error:
        error.add_note(_IN_REFERENCE)
        raise


def summary_of(error: BaseException) -> str:
    """Any exception in one line."""
    if moved := moved_name(error):
        return moved
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if lines[:1] == ["in user code:"]:  # TensorFlow puts a traceback before the cause
        name = f"{type(error).__name__}: "
        lines = [line.removeprefix(name) for line in lines if line.startswith(name)] or lines
    first = _up_to_the_cause(lines)
    summary = f"{type(error).__name__}: {first}" if first else type(error).__name__
    if _IN_REFERENCE in getattr(error, "__notes__", ()):
        return f"{summary.rstrip('.')}. {_IN_REFERENCE}"
    return summary


def _up_to_the_cause(lines: list[str]) -> str:
    """Keras puts a line of its own before the cause, for each layer that the error went through."""
    innermost = ""
    for line in lines:
        if building := re.match(r"Could not automatically infer .*? of ('.*?\)).*:$", line):
            innermost = f"While building {building[1]}:"
        elif re.match("Exception encountered when calling|.*Exception encountered:$", line):
            innermost = line
        else:
            return innermost if line.startswith("Arguments rec") else f"{innermost} {line}".strip()
    return innermost


def in_a_sentence(error: Exception) -> str:
    """Any exception in a few words. One from another process has been summed up there."""
    own = str(error) if isinstance(error, CaseError) else getattr(error, "summary", None)
    return (own or summary_of(error))[:200].rstrip(".")
