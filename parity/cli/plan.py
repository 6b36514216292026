"""`parity plan`."""

from typing import TYPE_CHECKING, Any

import click

from parity.cli import options
from parity.core.errors import CaseError, UsageError

if TYPE_CHECKING:
    from parity.core.jobs import Job


@click.command(short_help="Show how the engine would split a model, and the memory per rank.")
@click.argument("target")
@options.list_option("--backend", "[default: the first installed]")
@options.world_size
@options.layout
@options.keyword
@options.timeout
@options.unsafe
def plan(target: str, keyword: str | None, timeout: float, unsafe: bool, **flags: Any) -> None:
    """Show how the engine would split each Keras model in TARGET, and the memory per rank."""
    from contextlib import closing
    from dataclasses import replace

    from parity.processes import hygiene
    from parity.processes.worker import WorkerError
    from parity.session.executor import Executor
    from parity.session.selection.choose import Request, choose

    settings = options.settings_from(flags)
    settings = replace(settings, backend=settings.backend or settings.backends[:1])
    with closing(Executor(timeout)) as executor:
        request = Request([target], settings, keyword, safe_mode=not unsafe)
        planned = False
        for job in choose(request, executor, click.echo).jobs:
            if job.is_script:
                continue
            try:
                text = executor.call(job.backend, hygiene.run, hygiene.context(), _plan, job)
            except (CaseError, WorkerError) as error:
                raise UsageError(f"{job.case.id}: {getattr(error, 'summary', error)}") from None
            if text:
                planned = True
                click.echo(f"{job.case.id} on {job.backend}\n{text}\n")
    if not planned:
        raise UsageError(f"{target}: it holds no Keras model")


def _plan(job: "Job") -> str | None:
    from parity.adapters.tensor_parallel import plan_of
    from parity.loop.loading import build_subject
    from parity.subjects import KerasModel

    subject = build_subject(job)
    return str(plan_of(subject, job.world_size)) if isinstance(subject, KerasModel) else None
