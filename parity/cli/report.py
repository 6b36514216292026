"""`parity report`."""

from pathlib import Path

import click

from parity.cli import options


@click.command()
@click.argument("paths", metavar="RESULTS...", nargs=-1, required=True, type=Path)
@click.option(
    "--baseline",
    metavar="RESULTS",
    type=Path,
    help="Earlier results to compare with. A new failure or a vanished job gives exit status 1.",
)
@options.out
def report(paths: tuple[Path, ...], baseline: Path | None, out: Path) -> None:
    """Merge the results of earlier runs and render them.

    Each of RESULTS is a results.json, or a folder that holds one. Of two results with one id, the
    worse is kept. No deep-learning framework is needed.
    """
    from rich.console import Console

    from parity.core.credentials.hiding import Credentials
    from parity.core.results import Results
    from parity.report import merge, read_results, write_reports
    from parity.report.changes import compare
    from parity.report.terminal import print_changes, print_report

    def read(path: Path) -> Results:
        """The file may be from before credentials were hidden."""
        run = read_results(path)
        return run.model_copy(update={"results": [*map(Credentials().in_result, run.results)]})

    results = merge([read(path) for path in paths])
    before = merge([read(baseline)]) if baseline else None
    write_reports(results, out, before)

    console = Console()
    print_report(results, console)
    changes = compare(results, before) if before else None
    if changes:
        print_changes(changes, console)
    click.echo(f"Report: {click.format_filename(out / 'index.html')}")
    if changes and changes.regressed:
        raise SystemExit(1)
