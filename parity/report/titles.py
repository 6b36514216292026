"""What the page calls a job, read from its id."""

import contextlib
import shlex
from typing import NamedTuple

from parity.core.results import Result

_AGAINST = " against "


class Title(NamedTuple):
    """A case has a `name`. A script or a pair of traces has its two sides instead."""

    name: str = ""
    reference: str = ""
    candidate: str = ""


def title(job: Result) -> Title:
    if job.engine in ("script", "recorded") and _AGAINST in job.id:
        reference = _reference(job)
        return Title("", reference, job.id.removesuffix(_AGAINST + reference))
    case = job.id.rpartition(f"-{job.backend}-{job.engine}-")[0]
    case = case or job.id.removesuffix(f"-{job.engine}")  # a script's case has no other axes
    file, _, label = case.partition("::")
    return Title(label or file)


def _reference(job: Result) -> str:
    """A command may have the word "against" in it too."""
    with contextlib.suppress(ValueError):
        for word in shlex.split(job.reproduce):
            if job.id.endswith(_AGAINST + word):
                return word
    # A reference that the rerun command doesn't name is derived, and has the candidate's words.
    parts = job.id.split(_AGAINST)
    return _AGAINST.join(parts[len(parts) // 2 :])
