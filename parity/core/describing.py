"""One job as plain text, for an assertion or a test's failure, and as HTML for a notebook."""

from parity.core.records import JobRecord
from parity.core.templates import render
from parity.core.wording import (
    compared,
    count,
    distinct,
    divergence,
    number,
    one_line,
    percent,
    printable,
    worst_tensors,
)

_TENSORS_IN_TEXT = 5
_TENSORS_IN_HTML = 10


def result_html(result: JobRecord) -> str:
    tensors = worst_tensors(result.tensors, _TENSORS_IN_HTML)
    return render("parity.core", "notebook.html", job=result, tensors=tensors)


def describe(result: JobRecord) -> str:
    """Everything needed to act on one job, as plain text."""
    lines = [f"{result.status}: {result.id}"]
    if result.checks:
        lines.append(f"checks: {distinct(f'{c} {s}' for c, s in result.checks.items())}")
    if result.compared:
        lines.append(f"compared: {compared(result)}")
    if result.split_fraction is not None:
        lines.append(f"split: {percent(result.split_fraction)} of the parameters")
    if result.first_divergence:
        lines.append(f"first divergence: {divergence(result.first_divergence)}")
    if result.message:
        lines.append(result.message)
    lines += [f"diagnosis: {sentence}" for sentence in result.diagnosis]
    lines += [f"note: {note}" for note in result.notes]
    lines += [f"not exercised: {path}" for path in result.unexercised]
    lines += _tensor_table(result)
    if result.details:
        lines.append(result.details.rstrip())
    if result.reproduce:
        lines.append(f"reproduce: {result.reproduce}")
    return printable("\n".join(lines))


def _tensor_table(result: JobRecord) -> list[str]:
    tensors = worst_tensors(result.tensors, _TENSORS_IN_TEXT)
    if not tensors:
        return []
    rows = [("", "check", "tensor", "step", "gap", "floor", "gap/floor", "max abs", "")]
    for t in tensors:
        figures = map(number, (t.gap, t.floor, t.ratio, t.max_abs))
        note = one_line(t.note or ("downstream" if t.downstream else ""))
        rows.append((t.status, t.check, one_line(t.name), str(t.step), *figures, note))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    limit = f", limit {number(result.k)} on gap/floor" if result.k else ""
    title = f"worst {len(tensors)} of {count(len(result.tensors), 'tensor')}{limit}:"
    return [title, *(("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)]
