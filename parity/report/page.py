"""index.html: the top is rendered here, and the matrix and the jobs in the browser."""

from typing import Any, NamedTuple

from markupsafe import Markup

from parity.core.records import FAILING
from parity.core.results import Result, Results
from parity.core.templates import render
from parity.core.wording import SYMBOLS, one_line, printable, reason
from parity.report import overview
from parity.report.changes import Changes
from parity.report.matrix import Matrix
from parity.report.packing import JOBS_PER_CHUNK, Allowance, pack, to_json
from parity.report.titles import Title, title

MAX_BYTES = 14_000_000
_CHUNKS_GO_HERE = "<!-- chunks -->"
_AXES = ("op", "case", "backend", "engine", "world_size", "dtype", "optimizer", "mode", "status")
_ONE_JOB = {
    "crash": "The job crashed",
    "timeout": "The job timed out",
    "error": "The job ended in an error",
    "fail": "The candidate differs from the reference",
    "inconclusive": "The job is inconclusive",
    "skip": "The job was skipped",
    "known-failure": "The job fails, as it is known to",
    "pass": "The candidate matches the reference",
}


class _Extras(NamedTuple):
    weak: str
    why: str
    diagnosis: str
    onset: str
    """The check of the first divergence."""
    unexercised: str
    change: str
    ranks: str
    limit: float


def render_page(run: Results, matrix: Matrix, changes: Changes | None) -> str:
    index = to_json(_index(run, matrix, changes)).replace("<", "\\u003c")
    verdict = overview.verdict(run, len(changes.vanished) if changes else 0)
    alone = len(run.results) == 1 and not (run.partial or run.problems or changes)
    page = render(
        "parity.report",
        "page.html",
        run=run,
        matrix=matrix,
        changes=changes,
        verdict=verdict,
        alone=alone,
        headline=_ONE_JOB[run.results[0].status] if alone else verdict.headline,
        warnings=overview.warnings(run),
        failures=overview.failures(run),
        where=overview.where(run),
        unproven=overview.unproven(run),
        unexercised=overview.unexercised(run),
        evidence=list(overview.evidence(run)),
        provenance=overview.provenance(run),
        index=Markup(index),
    )
    size = len(page.encode(errors="replace"))
    chunks, allowance = pack(run.results, MAX_BYTES - size)
    tail = render("parity.report", "chunks.html", chunks=chunks, trimmed=allowance != Allowance())
    return page.replace(_CHUNKS_GO_HERE, tail)


def _index(run: Results, matrix: Matrix, changes: Changes | None) -> dict[str, Any]:
    """What the matrix and the filters need of every job, with each repeated word stored once."""
    words: dict[str, int] = {}
    sections = changes.sections() if changes else {}
    changed = {c.job.id: f"{kind}: {c.note}" for kind, cs in sections.items() for c in cs}

    def word(value: object) -> int:
        return words.setdefault(str(value), len(words))

    def row(job: Result, cells: dict[Any, str]) -> list[Any]:
        extras = (*title(job), *_extras(job, changed.get(job.id, "")))
        return [
            job.id,
            [word(value) for value in (*(getattr(job, axis) for axis in _AXES), *extras)],
            [word(cells.get(check, "")) for check in matrix.checks],
            [job.ratios.get(check) if job.k else None for check in matrix.checks],
        ]

    jobs = [row(job, cells) for job, cells in zip(run.results, matrix.jobs, strict=True)]
    vanished = [row(change.job, {}) for change in sections.get("vanished", [])]
    return {
        "fields": [*_AXES, *Title._fields, *_Extras._fields],
        "jobs": jobs,
        "vanished": vanished,
        "words": list(words),
        "ops": list(dict.fromkeys(map(printable, matrix.ops))),
        "backends": matrix.backends,
        "checks": matrix.checks,
        "symbols": SYMBOLS,
        "failing": sorted(FAILING),
        "hasBaseline": changes is not None,
        "jobsPerChunk": JOBS_PER_CHUNK,
    }


def _extras(job: Result, change: str) -> _Extras:
    return _Extras(
        weak=overview.weak_placement(job),
        why="" if job.status == "pass" else one_line(reason(job), 300),
        diagnosis=one_line(" ".join(job.diagnosis), 600),
        onset=job.first_divergence.check if job.first_divergence else "",
        unexercised=one_line(" ".join(job.unexercised), 300),
        change=change,
        ranks=_ranks(job),
        limit=job.k or 0,
    )


def _ranks(job: Result) -> str:
    if list(job.mesh) == ["world"]:
        return f"world size {job.world_size}"
    return printable(f"mesh {', '.join(f'{axis}={size}' for axis, size in job.mesh.items())}")
