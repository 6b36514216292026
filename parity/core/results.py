"""The verdict on one job, and a whole results.json."""

from typing import Any

from pydantic import Field

from parity.core.describing import describe, result_html
from parity.core.records import JobRecord, Record

SCHEMA = 1


class Result(JobRecord):
    """The verdict on one job."""

    def __str__(self) -> str:
        return describe(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return result_html(self)


class Results(Record):
    """A whole results.json."""

    format: int = Field(default=SCHEMA, alias="schema")
    partial: bool = False
    environment: dict[str, Any] = Field(default_factory=dict)
    """`versions` (package to version), `python`, `platform`, `commit` and `date`."""
    problems: list[str] = Field(default_factory=list)
    """What fails the run without belonging to a job, such as a stale known failure."""
    left_out: list[str] = Field(default_factory=list)
    """The ids of the jobs that exist, and that a filter such as `-k` kept from running."""
    results: list[Result] = Field(default_factory=list)
