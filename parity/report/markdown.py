"""summary.md, short enough for a pull-request comment."""

import re
from collections.abc import Iterator

from parity.core.results import Result, Results
from parity.core.wording import SYMBOLS, count, distinct, one_line, printable, reason
from parity.report import overview
from parity.report.changes import Changes
from parity.report.matrix import SEVERITY, Matrix

MAX_CHARACTERS = 60_000  # GitHub refuses a comment above 65,536
MAX_LISTED = 10
MAX_ROWS = 150

_ICONS = {"pass": "✅", "fail": "❌", "inconclusive": "⚠️"}
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
# Entities rather than backslashes, so that no dialect of Markdown sees a tag. GitHub finds
# mentions and bare links after it has parsed the text; a zero-width space stops that.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_MENTION = re.compile(r"(@|\\#|www(?=\.)|:(?=//))(?=\S)")


def render_markdown(run: Results, matrix: Matrix, changes: Changes | None) -> str:
    kept: list[str] = []
    size = 0
    for block in _blocks(run, matrix, changes):
        size += len(block) + 2
        if size > MAX_CHARACTERS:
            kept.append("The rest is too long for a comment: see index.html.")
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _text(text: str, limit: int = 600) -> str:
    """Text from a user, shown as it is. It must not begin a line, where more is markup."""
    escaped = _MARKUP.sub(r"\\\g<0>", one_line(text, limit)).translate(_ENTITIES)
    return _MENTION.sub(r"\1&#8203;", escaped)


def _code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}sh\n{printable(text)}\n{fence}"


def _blocks(run: Results, matrix: Matrix, changes: Changes | None) -> Iterator[str]:
    verdict = overview.verdict(run, len(changes.vanished) if changes else 0)
    yield f"## {_ICONS[verdict.status]} Parity: {verdict.headline}"
    if len(verdict.counts) > 1:
        yield " · ".join(f"{n:,} {status}" for status, n in verdict.counts.items())
    yield from (f"**{warning}**" for warning in overview.warnings(run))
    yield from (f"**Problem:** {_text(problem)}" for problem in run.problems[:MAX_LISTED])
    if changes:
        yield from _changes(changes)
    if failures := overview.failures(run):
        yield "### Failures"
        yield _text(overview.where(run))
        yield from _failures(failures)
    yield from _unproven(overview.unproven(run))
    if facts := list(overview.evidence(run)):
        yield "### Behind the passes"
        yield "\n".join(f"- {_text(f.label)}: **{f.figure}**. {f.meaning}" for f in facts)
    if run.results:
        yield _matrix(matrix)
    if origin := overview.provenance(run):
        yield f"<sub>{' · '.join(_text(f'{k} {v}', 200) for k, v in origin.items())}</sub>"


def _changes(changes: Changes) -> Iterator[str]:
    yield f"**{changes.sentence()}**"
    for title, listed in changes.sections().items():
        limit = 3 if listed is changes.added else MAX_LISTED
        lines = [f"- {title}: {_text(c.job.id)} ({c.note})" for c in listed[:limit]]
        if len(listed) > limit:
            lines.append(f"- and {len(listed) - limit:,} more {title}")
        yield "\n".join(lines)


def _failures(groups: list[list[Result]]) -> Iterator[str]:
    for job, *alike in groups[:MAX_LISTED]:
        more = f" and {len(alike):,} alike ({distinct(j.backend for j in alike)})" if alike else ""
        lines = [f"**{SYMBOLS[job.status]} {job.status}** {_text(job.id + more)}"]
        if reason(job):
            lines.append(f"- Reason: {_text(reason(job))}")
        lines += [f"- Diagnosis: {_text(sentence)}" for sentence in job.diagnosis[:3]]
        yield "\n".join(lines)
        if job.reproduce:
            yield _code(job.reproduce)
    yield from _left_out(groups)


def _unproven(groups: list[list[Result]]) -> Iterator[str]:
    if not groups:
        return
    yield "### Not proven"
    lines = []
    for job, *alike in groups[:MAX_LISTED]:
        more = f" and {len(alike):,} alike" if alike else ""
        lines.append(f"- **{job.status}** {_text(job.id)}{more}: {_text(reason(job), 300)}")
    yield "\n".join(lines)
    yield from _left_out(groups)


def _left_out(groups: list[list[Result]]) -> Iterator[str]:
    if rest := sum(map(len, groups[MAX_LISTED:])):
        yield f"And {count(rest, 'more job')}: see index.html."


def _matrix(matrix: Matrix) -> str:
    ops = sorted(matrix.ops, key=lambda op: SEVERITY[matrix.worst(op)])
    rows = [["operation", *matrix.checks], ["---", *(":-:" for _ in matrix.checks)]]
    for op in ops[:MAX_ROWS]:
        cells = (
            "".join(SYMBOLS.get(matrix.cells.get((op, b, check), ""), "·") for b in matrix.backends)
            for check in matrix.checks
        )
        rows.append([_text(op, 80), *cells])
    legend = distinct(f"{SYMBOLS[status]} {status}" for status in reversed(matrix.statuses()))
    shown = f"the worst {MAX_ROWS} of " if len(ops) > MAX_ROWS else ""
    return "\n\n".join(
        [
            f"<details><summary>Matrix of {shown}{count(len(ops), 'operation')}</summary>",
            f"Each cell: {_text(distinct(matrix.backends))}. {legend}, · no such check.",
            "\n".join(f"| {' | '.join(row)} |" for row in rows),
            "</details>",
        ]
    )
