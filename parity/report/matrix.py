"""The operation × check matrix behind every format, and its CSV form."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from parity.core.records import CHECKS, Check
from parity.core.results import Result
from parity.core.wording import SYMBOLS, one_line

SEVERITY = {status: rank for rank, status in enumerate(SYMBOLS)}

_USUAL_CHECKS: tuple[Check, ...] = ("placement", "forward", "loss", "gradient", "update")
_CHECKS_OF_KINDS: dict[str, tuple[Check, ...]] = {
    "pair": ("outputs",),
    "derivatives": ("forward", "gradient"),
    "script": ("start", "data", *_USUAL_CHECKS),
}
"""By engine. Every other engine runs a model."""
_EXPLAINED_BY = {"fail": "fail", "known-failure": "fail", "inconclusive": "inconclusive"}


@dataclass(frozen=True)
class Matrix:
    ops: list[str]
    backends: list[str]
    checks: list[Check]
    cells: dict[tuple[str, str, Check], str]
    """The worst status by operation, backend and check; absent where no check applies."""
    jobs: list[dict[Check, str]]
    """What each result, in order, put into the cells."""

    def has(self, op: str, backend: str) -> bool:
        return any((op, backend, check) in self.cells for check in self.checks)

    def worst(self, op: str) -> str:
        found = (self.cells.get((op, b, check)) for b in self.backends for check in self.checks)
        return min(filter(None, found), key=SEVERITY.__getitem__)

    def statuses(self) -> list[str]:
        return sorted(set(self.cells.values()), key=SEVERITY.__getitem__)


def build_matrix(results: Sequence[Result]) -> Matrix:
    rows = _own_checks(results)
    seen = set().union(*rows)
    columns = [check for check in CHECKS if check in seen]
    jobs = [
        _cells(result, [check for check in columns if check in row])
        for result, row in zip(results, rows, strict=True)
    ]
    cells: dict[tuple[str, str, Check], str] = {}
    for result, job in zip(results, jobs, strict=True):
        for check, status in job.items():
            key = result.op, result.backend, check
            cells[key] = min(cells.get(key, "pass"), status, key=SEVERITY.__getitem__)
    ops = sorted({result.op for result in results}, key=lambda op: (op.casefold(), op))
    return Matrix(ops, sorted({result.backend for result in results}), columns, cells, jobs)


def _own_checks(results: Sequence[Result]) -> list[set[Check]]:
    """The checks that each job has, or would have had, going by the jobs most like it."""

    def kind(result: Result) -> str:
        return result.engine if result.engine in _CHECKS_OF_KINDS else "model"

    of_kind: dict[tuple[str, str], set[Check]] = defaultdict(set)
    of_case: dict[tuple[str, str], set[Check]] = defaultdict(set)
    of_models = set(_USUAL_CHECKS)
    for result in results:
        of_kind[result.op, kind(result)].update(result.checks)
        of_case[result.op, result.case].update(result.checks)
        if kind(result) == "model":
            of_models.update(result.checks)
    return [
        of_kind[result.op, kind(result)]
        or of_case[result.op, result.case]  # it ended before its kind was known
        or set(_CHECKS_OF_KINDS.get(result.engine, of_models))
        for result in results
    ]


def _cells(result: Result, row: list[Check]) -> dict[Check, str]:
    if result.status == "pass":
        return dict(result.checks) or dict.fromkeys(row, "not-run")
    cause = _EXPLAINED_BY.get(result.status)
    if cause not in result.checks.values():
        # No check accounts for the status, so it takes the whole row: the passes of the
        # operation's other jobs must not hide a job that never reached a verdict.
        return dict.fromkeys(row, result.status)
    return {c: result.status if status == cause else status for c, status in result.checks.items()}


def render_csv(matrix: Matrix, backend: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["op", *matrix.checks])
    for op in matrix.ops:
        if matrix.has(op, backend):
            statuses = (matrix.cells.get((op, backend, check), "") for check in matrix.checks)
            writer.writerow([_not_a_formula(one_line(op)), *statuses])
    return text.getvalue()


def _not_a_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
