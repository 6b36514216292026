"""One job as HTML without scripts, for a notebook."""

from parity.report.templates import render
from parity.report.text import worst_tensors
from parity.results import Result

MAX_TENSORS = 10


def result_html(result: Result) -> str:
    return render("notebook.html", job=result, tensors=worst_tensors(result.tensors, MAX_TENSORS))
