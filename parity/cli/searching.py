"""A search as the terminal sees it."""

import contextlib
import itertools
import os
import re
from dataclasses import replace
from pathlib import Path

from parity.cli.session import progress_line, publish
from parity.cli.terminal import Terminal
from parity.core.errors import UsageError
from parity.core.jobs import Case, Job, Source
from parity.core.mesh import Mesh
from parity.core.records import FAILING
from parity.core.results import Result, Results
from parity.processes import hygiene
from parity.processes.worker import Worker, WorkerError
from parity.report.ownership import check_folder
from parity.session.executor import Executor
from parity.session.outcome import environment, exit_status
from parity.session.search.hunt import hunt
from parity.session.search.pinning import case_file
from parity.session.selection.choose import Request, choose
from parity.session.selection.expand import jobs_for, matching


def search(request: Request, seconds: float, examples: int, timeout: float, out: Path) -> int:
    """Returns the exit status."""
    console = Terminal()
    check_folder(out)
    settings = request.settings
    settings = replace(
        settings,
        mesh=settings.mesh or tuple(map(Mesh.of_size, (2, 3, 4))),
        optimizer=settings.optimizer or ("sgd", "adam"),
    )
    with contextlib.closing(Executor(timeout)) as executor:
        cases = choose(replace(request, keyword=None), executor, console.print).cases
    cases = [each for each in cases if each.source.function and each.source.example is None]
    # A drawn width may leave nothing to split, which is no fault.
    jobs = [replace(job, checkpoint=False, must_split=False) for job in jobs_for(cases, settings)]
    jobs = [job for job in jobs if not job.is_script]  # each draw would take minutes
    if not (jobs := matching(jobs, request.keyword or "")):
        raise UsageError("there is nothing to search: that takes case functions, and -k must match")

    seen: list[Result] = []
    found: list[Result] = []

    def hear(result: Result) -> None:
        # A drawn case is in no file, and the failures on the way to the smallest add nothing.
        if result.status not in FAILING:
            seen.append(result.model_copy(update={"reproduce": ""}))
        progress_line(console, result)

    backends = list(dict.fromkeys(job.backend for job in jobs))
    interruption = None
    try:
        for backend in backends:
            own = [job for job in jobs if job.backend == backend]
            arguments = (hunt, own, seconds / len(backends), examples, timeout)
            os.environ.setdefault("KERAS_BACKEND", backend)  # a drawn argument may be Keras' own
            worker = Worker(backend)
            try:
                haul = worker.call(hygiene.run, hygiene.context(), *arguments, listener=hear)
            except WorkerError as error:
                raise UsageError(f"the search failed on {backend}: {error.summary}") from None
            finally:
                worker.stop()
            if job := haul.smallest:
                path = _write_case(job, case_file(job, haul.results[job.id]), out)
                found.append(_rerun_from(path, job, haul.results[job.id]))
                how = "the smallest failure" if haul.shrunk else "a failure, partly shrunk,"
                console.print(f"Wrote {how} to {path}", soft_wrap=True)
    except KeyboardInterrupt as error:
        if not found + seen:
            raise  # the earlier report stays
        interruption = error
    results = Results(partial=bool(interruption), environment=environment(), results=found + seen)
    publish(results, out, console)
    if interruption:
        raise interruption
    return exit_status(results)


def _write_case(job: Job, text: str, out: Path) -> Path:
    """Beside any other file of that name, which the user may have edited."""
    stem = re.sub(r"\W+", "_", f"{job.case.label:.80}_{job.backend}")
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    paths, content = (out / "found" / f"{name}.py" for name in names), text.encode()
    path = next(each for each in paths if not each.exists() or each.read_bytes() == content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _rerun_from(path: Path, job: Job, result: Result) -> Result:
    name = job.case.name
    case = Case(path.name, name, name, job.case.op, Source("function", str(path.absolute()), name))
    return result.model_copy(update={"reproduce": replace(job, case=case).command()})
