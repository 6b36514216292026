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
    checks_of: dict[str, set[Check]] = defaultdict(set)
    for result in results:
        checks_of[result.op].update(result.checks)
    seen = set().union(*checks_of.values())
    if not all(checks_of.values()):
        seen.update(_USUAL_CHECKS)
    columns = [check for check in CHECKS if check in seen]

    jobs = [
        _cells(result, [c for c in columns if c in (checks_of[result.op] or seen)])
        for result in results
    ]
    cells: dict[tuple[str, str, Check], str] = {}
    for result, job in zip(results, jobs, strict=True):
        for check, status in job.items():
            key = result.op, result.backend, check
            cells[key] = min(cells.get(key, "pass"), status, key=SEVERITY.__getitem__)
    ops = sorted(checks_of, key=lambda op: (op.casefold(), op))
    return Matrix(ops, sorted({result.backend for result in results}), columns, cells, jobs)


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
