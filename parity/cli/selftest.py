"""`parity selftest`."""

from pathlib import Path
from typing import Any

import click

from parity.cli import options


@click.command(short_help="Plant known faults, and see which ones the harness catches.")
@options.backend
@options.dtype
@options.seed
@options.keyword
@options.timeout
@click.option("--out", type=options.FILE, metavar="DIR", default="reports", show_default=True)
def selftest(keyword: str | None, timeout: float, out: Path, **flags: Any) -> None:
    """Plant known faults, and see which ones the harness catches and where.

    60 faults of tensor, data, pipeline, expert and context parallelism go into models on torch
    ranks, and one for each check into a Keras model on each backend. 51 of the 60, and 6 of a
    loader, also go into a script for `parity script`: `-k script` chooses those. Beside the
    transformer's verdicts is what fixed tolerances would have said. In the reports, a fault that
    is caught has the status `fail`.

    Exit status: 0 every fault is caught and every correct variant passes; 1 otherwise.
    """
    from rich.progress import Progress

    from parity.cli.terminal import Terminal
    from parity.core.axes import installed_backends, not_installed
    from parity.core.results import Results
    from parity.report import write_reports
    from parity.report.ownership import check_folder
    from parity.selftest import scripts, trials
    from parity.selftest.table import print_trials
    from parity.session.outcome import environment

    console = Terminal()
    planned = trials.plan(options.settings_from(flags), keyword)
    check_folder(out)
    if "torch" not in installed_backends():
        console.print(f"The faults on torch ranks are left out, since {not_installed('torch')}.")
    if "jax" in installed_backends() and not scripts.has_optax():
        console.print("The jax scripts are left out, since optax is not installed.")

    done: list[trials.Trial] = []
    try:
        with Progress(console=console, disable=not console.is_terminal) as progress:
            running = trials.run(planned, timeout)
            for trial in progress.track(running, len(planned), description="Planting faults"):
                done.append(trial)
                if not console.is_terminal:
                    click.echo(f"[{len(done)}/{len(planned)}] {trial.result.id}", err=True)
    finally:
        if done:  # or the earlier report stays
            results = Results(partial=len(done) < len(planned), environment=environment())
            results.results = [each.record() for each in done]
            print_trials(done, console)
            write_reports(results, out)
            console.print(f"\nReport: {out / 'index.html'}", soft_wrap=True)
    raise SystemExit(0 if all(each.as_it_should_be for each in done) else 1)
