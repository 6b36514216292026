"""`parity compare`."""

import math
from pathlib import Path

import click

from parity.cli import options


def _tolerance(
    context: click.Context, option: click.Parameter, value: float | None
) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter(f"{value} is not a finite number of 0 or more")
    return value


@click.command()
@click.argument("reference", metavar="A", type=Path)
@click.argument("candidate", metavar="B", type=Path)
@click.option("--atol", type=float, callback=_tolerance, help="A fixed absolute tolerance.")
@click.option("--rtol", type=float, callback=_tolerance, help="A fixed relative tolerance.")
@options.out
@click.option("--strict", is_flag=True, help="Exit with status 1 if the result is inconclusive.")
def compare(
    reference: Path,
    candidate: Path,
    atol: float | None,
    rtol: float | None,
    out: Path,
    strict: bool,
) -> None:
    """Judge the recorded trace B against the reference A.

    Each is a path that was given to parity.record. A needs --atol or --rtol if it has no
    calibration. No deep-learning framework is needed.
    """
    from parity.cli.session import publish
    from parity.cli.terminal import Terminal
    from parity.core.results import Results
    from parity.report.ownership import check_folder
    from parity.session.outcome import environment, exit_status
    from parity.traces.comparing import compare_traces

    check_folder(out)
    result = compare_traces(reference, candidate, atol, rtol)
    results = Results(environment=environment(), results=[result])
    publish(results, out, Terminal())
    raise SystemExit(exit_status(results, strict))
