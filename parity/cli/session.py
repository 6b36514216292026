"""A run as the terminal sees it: progress, then the reports, whatever ends it."""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from parity.cli.terminal import Terminal
from parity.core.errors import UsageError
from parity.core.jobs import Job
from parity.core.records import FAILING
from parity.core.results import Result, Results
from parity.core.wording import printable
from parity.processes.capacity import affordable_executors
from parity.report import merge, write_reports
from parity.report.ownership import check_folder
from parity.report.terminal import print_report
from parity.session import known_failures
from parity.session.executor import Executor
from parity.session.fingerprints import Fingerprints
from parity.session.journal import Journal
from parity.session.outcome import environment, exit_status
from parity.session.runner import Finished, run_jobs
from parity.session.selection.choose import Request, Selection, choose


def run(
    request: Request, workers: str, timeout: float, out: Path, strict: bool, resume: bool = False
) -> int:
    """Returns the exit status."""
    console = Terminal()
    if workers != "auto" and not (workers.isdecimal() and int(workers) <= 256):
        raise UsageError(f"-n takes auto, or a number up to 256, not {workers!r}")
    check_folder(out)
    fingerprints = Fingerprints()
    with contextlib.closing(Executor(timeout)) as first:
        selection, journal = choose(request, first, console.print), Journal(out)
        fingerprints.expect(selection.known)
        kept = fingerprints.verdicts(selection.jobs, journal.earlier_results()) if resume else {}
        done = [Finished(job, kept[job.id]) for job in selection.jobs if job.id in kept]
        jobs = [job for job in selection.jobs if job.id not in kept]
        journal.resumed = [each.fingerprint for each in kept.values()]
        if resume:
            total = len(selection.jobs)
            console.print(f"Resuming: {len(done)} of {total} jobs have their verdict in {out}.")
        count = _executor_count(workers, jobs)
        executors = [first, *(Executor(timeout) for _ in range(count - 1))]
        interruption = None
        try:
            for each in _with_progress(jobs, selection.known, executors, console):
                done.append(each)
                if each.result and not each.bad_input:
                    fingerprints.mark(each.result, each.job, each.inputs)
                    journal.add(each.result.model_dump_json())
        except KeyboardInterrupt as error:
            interruption = error

    if interruption and not any(each.result for each in done[len(journal.resumed) :]):
        raise interruption  # with nothing new to tell, the earlier report stays
    refused = [each.result.message for each in done if each.bad_input and each.result]
    if refused and len(refused) == len(done):
        raise UsageError(refused[0])
    results = _results(selection, done, partial=interruption is not None)
    publish(results, out, console, journal.close)
    if refused:
        raise UsageError(refused[0])
    if interruption:
        raise interruption
    if (status := exit_status(results, strict)) == 2:
        raise UsageError("no job passed, so nothing has been shown")
    return status


def _with_progress(
    jobs: Sequence[Job],
    known: Sequence[known_failures.KnownFailure],
    executors: Sequence[Executor],
    console: Console,
) -> Iterator[Finished]:
    """A bar in a terminal, and a line per job in a log. Known failures are applied as jobs end."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    text = TextColumn("{task.description}", markup=False)

    def tell(text: str) -> None:
        console.print(printable(text), style="dim", soft_wrap=True)

    with (
        Progress(*columns, text, console=console) as progress,
        contextlib.closing(run_jobs(jobs, executors, tell)) as finished,
    ):
        bar, failing = progress.add_task("", total=len(jobs)), 0
        for number, each in enumerate(finished, 1):
            result = each.result and known_failures.applied(known, each.job.case, each.result)
            yield dataclasses.replace(each, result=result)
            if result:
                failing += result.status in FAILING
                if not console.is_terminal:
                    progress_line(console, result, f"[{number}/{len(jobs)}] ")
            progress.update(bar, advance=1, description=f"{failing} failing" if failing else "")


def progress_line(console: Console, result: Result, prefix: str = "") -> None:
    """A long run should not keep the cause of a failure until its end."""
    cause = f": {result.message.partition(os.linesep)[0]}" if result.status in FAILING else ""
    text = "".join(filter(str.isprintable, result.id + cause))
    console.print(f"{prefix}{result.status:<7} {text}", soft_wrap=True)


def publish(
    results: Results, out: Path, console: Console, once_written: Callable[[], None] = lambda: None
) -> None:
    with _undisturbed():
        try:
            write_reports(results, out)  # first: the terminal may be a pipe that has closed
            once_written()
        finally:
            print_report(results, console)
        console.print(f"Report: {out / 'index.html'}", soft_wrap=True)


def _results(selection: Selection, done: Sequence[Finished], partial: bool) -> Results:
    order = {job.id: index for index, job in enumerate(selection.jobs)}
    in_order = sorted(done, key=lambda each: order[each.job.id])
    results = [each.result for each in in_order if each.result]
    ids = [*order, *(result.id for result in results)]
    stale = known_failures.stale(selection.known, selection.cases, ids) if selection.whole else []
    # Jobs that differ only in an axis that their subject decides have come to one id.
    run = Results(partial=partial, environment=environment(), problems=stale, results=results)
    return merge([run.model_copy(update={"left_out": selection.left_out})])


def _executor_count(workers: str, jobs: Sequence[Job]) -> int:
    if workers != "auto":
        return max(1, min(int(workers), len(jobs)))
    if any(job.case.source.kind == "hub" or job.device != "cpu" or job.is_script for job in jobs):
        return 1  # a pretrained model or a script may need most of the memory, or every GPU
    # A second worker of one backend takes about as long to start as a few jobs take to run.
    worth_it = max(len({job.backend for job in jobs}), len(jobs) // 3)
    return 1 if worth_it == 1 else min(affordable_executors(), worth_it)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """A second Ctrl-C must not cost the report."""
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {each: signal.signal(each, signal.SIG_IGN) for each in endings}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
