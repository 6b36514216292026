"""The jobs of `parity script`, each to its result."""

import contextlib
import errno
import time
from collections.abc import Generator, Sequence

from parity.core.credentials.hiding import Credentials
from parity.core.errors import CaseError, UsageError
from parity.core.results import Result
from parity.subjects.script.arguments import check_patterns
from parity.subjects.script.one_job import Job
from parity.subjects.script.pool import NotKept
from parity.subjects.script.request import Script
from parity.subjects.script.resuming import ResumedJob
from parity.subjects.script.running.command import Commands
from parity.subjects.script.running.outcome import Unfinished
from parity.subjects.script.running.progress import Progress
from parity.subjects.script.running.room import NoRoom
from parity.subjects.script.running.runs import Runs


def run_scripts(
    scripts: Sequence[Script],
    progress: Progress = lambda text: None,
    commands: Commands | None = None,
) -> Generator[Result, None, None]:
    """A job for each. They differ in their candidates alone."""
    check_patterns(scripts[0].metrics)
    then = scripts[0].then
    if then is not None and not (
        then.strip() and all(isinstance(s.candidate, str) for s in scripts)
    ):
        raise UsageError("--then takes a command, and resumes a --candidate that is one too")
    with contextlib.ExitStack() as stack:
        if commands is None:
            commands = stack.enter_context(contextlib.closing(Commands(scripts[0].files)))
        runs = stack.enter_context(
            contextlib.closing(Runs(scripts[0], commands, progress, scripts[1:]))
        )
        texts = [scripts[0].reference, scripts[0].then, *(str(s.candidate) for s in scripts)]
        credentials = Credentials(list(filter(None, texts)))
        for script in scripts:
            yield credentials.in_result(_result(script, runs, commands.views.note))
            runs.end_job()
            if script is not scripts[-1]:
                commands.release(str(script.candidate))


def run_script(script: Script, commands: Commands | None = None) -> Result:
    (result,) = run_scripts([script], commands=commands)
    return result


def _result(script: Script, runs: Runs, note: str) -> Result:
    kind = ResumedJob if script.then else Job
    started, job = time.monotonic(), kind(script, runs)
    try:
        while True:
            try:
                fields = job.fields()
                break
            except NotKept as lack:
                runs.start_over(lack)
                job = kind(script, runs)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        fields = {"status": "error", "message": str(runs.room.full())}
    except Unfinished as error:
        fields = {"status": error.status, "message": str(error), "details": error.details}
    except (CaseError, NoRoom) as error:
        fields = {"status": "error", "message": str(error)}
    fields["notes"] = list(
        filter(None, [*job.notes, *fields.get("notes", []), runs.allotment.note, note])
    )
    then = f", then {script.then}" if script.then else ""
    return Result(
        id=f"{script.candidate}{then} against {script.reference}",
        op=script.name,
        case=script.name,
        engine="script",
        mode="auto",
        seed=script.seed,
        reproduce=script.command(),
        seconds=time.monotonic() - started,
        **job.facts | fields,
    )
