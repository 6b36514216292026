"""A run as text, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from parity.core.results import Result, Results
from parity.core.wording import (
    SYMBOLS,
    count,
    distinct,
    one_line,
    printable,
    reason,
)
from parity.report import overview
from parity.report.changes import Changes
from parity.report.matrix import Matrix, build_matrix

if TYPE_CHECKING:
    from rich.console import Console

MAX_LISTED = 10

_STYLES = {
    "crash": "bold magenta",
    "timeout": "bold magenta",
    "error": "bold magenta",
    "fail": "bold red",
    "inconclusive": "yellow",
    "skip": "cyan",
    "known-failure": "yellow",
    "not-run": "dim",
    "pass": "green",
}
_SHORT = {
    "placement": "place",
    "forward": "fwd",
    "outputs": "out",
    "gradient": "grad",
    "update": "upd",
    "replicas": "repl",
    "checkpoint": "ckpt",
    "metric": "metr",
    "precision": "prec",
}
_NO_CHECK = "·"
_ASCII = str.maketrans("✓✗‼○·…→×÷", "+X!o.~>x/")


def print_report(results: Results, console: Console) -> None:
    """Prints the matrix, each failure with the command that reruns it, and the counts."""
    lines: list[Text] = []
    if results.results:
        lines += [*_matrix(build_matrix(results.results), console.width), Text()]
    lines += _failures(overview.failures(results))
    lines += _unproven(overview.unproven(results))
    lines += [Text(printable(problem), "red") for problem in results.problems]
    lines += [Text(warning, "yellow") for warning in overview.warnings(results)]
    verdict = overview.verdict(results)
    last = Text(verdict.headline, f"bold {_STYLES[verdict.status]}")
    if len(verdict.counts) > 1:
        last.append(f" ({distinct(f'{n:,} {s}' for s, n in verdict.counts.items())})", "default")
    _print([*lines, last], console)


def print_changes(changes: Changes, console: Console) -> None:
    lines = [Text(), Text(changes.sentence(), "bold red" if changes.regressed else "bold")]
    for title, listed in changes.sections().items():
        lines += [Text(f"  {title}: {one_line(c.job.id)} ({c.note})") for c in listed[:MAX_LISTED]]
        if len(listed) > MAX_LISTED:
            lines.append(Text(f"  and {len(listed) - MAX_LISTED:,} more {title}", "dim"))
    _print(lines, console)


def _print(lines: list[Text], console: Console) -> None:
    encoding = console.encoding
    for line in lines:
        if not encoding.startswith("utf"):
            plain = line.plain.translate(_ASCII)
            line.plain = plain.encode(encoding, "backslashreplace").decode(encoding)
        # The terminal wraps long lines itself, so that a copied command stays one line.
        console.print(line, soft_wrap=True)


def _matrix(matrix: Matrix, width: int) -> Iterator[Text]:
    ops = [one_line(op) for op in matrix.ops]
    op_width = max(map(cell_len, [*ops, "operation"]))
    between, gap, cell_width = "  ", " ", 2 * len(matrix.backends) - 1

    def room_for_names(titles: list[str]) -> int:
        return width - sum(max(len(title), cell_width) + len(between) for title in titles)

    titles: list[str] = list(matrix.checks)
    if room_for_names(titles) < op_width:
        titles = [_SHORT.get(title, title) for title in titles]
    if room_for_names(titles) < len("operation"):
        gap, cell_width, titles = "", len(matrix.backends), [title[:4] for title in titles]
    if room_for_names(titles) < len("operation"):
        between = " "
    op_width = min(op_width, max(room_for_names(titles), len("operation")))
    widths = [max(len(title), cell_width) for title in titles]
    header = ["operation".ljust(op_width), *map(str.ljust, titles, widths)]
    yield Text(between.join(header).rstrip(), "bold")

    for op, name in zip(matrix.ops, ops, strict=True):
        if cell_len(name) > op_width:  # names in a family differ at the end: Conv1D, Conv2D
            name = f"{name[: op_width - 6]}…{name[-5:]}"
        line = Text(set_cell_size(name, op_width))
        for check, column_width in zip(matrix.checks, widths, strict=True):
            for number, backend in enumerate(matrix.backends):
                status = matrix.cells.get((op, backend, check), "")
                line.append(gap if number else between)
                line.append(SYMBOLS.get(status, _NO_CHECK), _STYLES.get(status, "dim"))
            line.append(" " * (column_width - cell_width))
        line.rstrip()
        yield line

    legend = [f"{SYMBOLS[status]} {status}" for status in reversed(matrix.statuses())]
    if len(matrix.cells) < len(ops) * len(matrix.backends) * len(matrix.checks):
        legend.append(f"{_NO_CHECK} no such check")
    yield Text(one_line(f"Each cell: {distinct(matrix.backends)}.  {'  '.join(legend)}"), "dim")


def _failures(groups: list[list[Result]]) -> Iterator[Text]:
    if sum(map(len, groups)) <= MAX_LISTED:  # room for each job's own figures and command
        groups = [[job] for group in groups for job in group]
    for job, *alike in groups[:MAX_LISTED]:
        title = f"{SYMBOLS[job.status]} {job.status} "
        yield Text.assemble((title, _STYLES[job.status]), (one_line(job.id), "bold"))
        for sentence in filter(None, [reason(job), *job.diagnosis]):
            yield Text(f"  {one_line(sentence, 800)}")
        if job.reproduce:
            yield Text(f"  {printable(job.reproduce)}", "cyan")
        for other in alike[:3]:
            yield Text(f"  also {one_line(other.id)}", "dim")
        if len(alike) > 3:
            yield Text(f"  and {len(alike) - 3:,} more alike", "dim")
        yield Text()
    yield from _left_out(groups, "failed")


def _unproven(groups: list[list[Result]]) -> Iterator[Text]:
    for job, *alike in groups[:MAX_LISTED]:
        more = f" (and {len(alike):,} alike)" if alike else ""
        title = f"{SYMBOLS[job.status]} {job.status} "
        text = f"{one_line(job.id)}{more}: {one_line(reason(job), 300)}".removesuffix(": ")
        yield Text.assemble((title, _STYLES[job.status]), text)
    yield from _left_out(groups, "did not pass")
    if groups:
        yield Text()


def _left_out(groups: list[list[Result]], outcome: str) -> Iterator[Text]:
    if rest := sum(map(len, groups[MAX_LISTED:])):
        yield Text(f"{count(rest, 'more job')} {outcome}; see index.html.")
