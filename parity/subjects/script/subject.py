"""`parity.Script`: two commands as a subject, for cases and for `check`."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from parity.core.axes import SCRIPT_ENGINE, one_of
from parity.core.errors import CaseError, UsageError
from parity.core.jobs import Job
from parity.core.mesh import Mesh
from parity.core.subject import Subject
from parity.subjects.script import arguments, request
from parity.subjects.script.launchers.commands import has_other_hosts, on_ranks

_NOT_OPTIONS = ("reference", "candidate", "typed", "is_derived", "layout_file")
"""The fields of a request that follow from its other ones."""
_FROM_THE_RUN = ("steps", "seed", "atol", "rtol", "device")


class Script(Subject):
    """A training command against its reference, judged once and as `parity script` does.

    Args:
        reference: A command for the shell. None is the candidate's command on one rank.
        candidate: A command for the shell, or a folder that `--record` has written.
        **options: Those of `parity script`, such as `steps=4` or `same_data=True`. `mesh` is a
            dict of sizes, and `layout` a file or a dict.

    Raises:
        UsageError: For an unknown option, or a bad value.
    """

    experiment_class = ""  # it has none: whole runs are recorded, and not stepped in turns
    engine_name = SCRIPT_ENGINE
    fixed_axes: ClassVar = {"mesh": Mesh((1,)), "optimizer": "none"}

    def __init__(self, reference: str | None, candidate: str | Path, **options: Any) -> None:
        known = [each.name for each in fields(request.Script) if each.name not in _NOT_OPTIONS]
        for name in options:
            one_of("option of parity.Script", name, [*known, "writable"])
        self._given = arguments.checked(options)
        self.request = replace(_of_commands(reference, candidate), **self._given)

    @property
    def title(self) -> str:
        return self.request.name

    def request_in(self, job: Job, timeout: float) -> request.Script:
        """What the run was asked for fills in what this leaves open."""
        asked = {n: getattr(job, n) for n in _FROM_THE_RUN if getattr(job, n) != getattr(Job, n)}
        asked["timeout"] = timeout
        return replace(self.request, **asked | self._given)

    @property
    def texts(self) -> list[str]:
        """Its commands, and whatever else may hold a credential."""
        return [each for each in vars(self.request).values() if isinstance(each, str)]

    def settle(self, job: Job) -> NoReturn:
        """Only a job that was planned for a model gets here, one for each backend."""
        raise CaseError(
            f"{job.case.name} gave a parity.Script, which could not be told from its code: mark "
            f'it with @parity.case(engine="{SCRIPT_ENGINE}")'
        )


def _of_commands(reference: object, candidate: object) -> request.Script:
    side: str | Path
    if isinstance(candidate, os.PathLike):
        if not (side := Path(candidate)).is_dir():
            raise UsageError(f"{side}: no such folder. Give a command as a string")
    else:
        side = arguments.command("the candidate", candidate)
        side = Path(side) if os.path.isdir(side) else side
    if reference is not None:
        return request.Script(arguments.command("the reference", reference), side)
    if isinstance(side, Path) or has_other_hosts(side):
        raise UsageError("a recording, or a command for several hosts, needs a reference")
    return request.Script(on_ranks(side, 1), side, typed=(side,), is_derived=True)
