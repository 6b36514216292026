"""Runs each planted fault as an ordinary job, and holds the result against what was planted."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parity.core import axes
from parity.core.errors import UsageError
from parity.core.jobs import Case, Job, Source
from parity.core.results import Result
from parity.processes.worker import WorkerError
from parity.selftest import cases, scripts
from parity.selftest.faults import Planted
from parity.session.executor import Executor
from parity.session.selection.expand import jobs_for, matching
from parity.session.selection.settings import Settings
from parity.session.selection.targets import label
from parity.subjects import TorchModule


@dataclass(frozen=True)
class Trial:
    planted: Planted
    result: Result
    usual: Mapping[str, bool] = field(default_factory=dict)
    """Whether each fixed-tolerance comparison passes; only the transformer has them."""

    @property
    def as_it_should_be(self) -> bool:
        """An error or a crash catches nothing: a silent fault must be found by a check."""
        return self.result.status == ("fail" if self.planted.check else "pass")

    @property
    def located(self) -> bool:
        first = self.result.first_divergence
        return first is not None and self.planted.located(first)

    @property
    def margin(self) -> float | None:
        """Gap ÷ floor where it first fails, or else the largest anywhere."""
        first = self.result.first_divergence
        if first is None:
            return max(self.result.ratios.values(), default=None)
        where = (first.check, first.tensor, first.step)
        rows = [row for row in self.result.tensors if (row.check, row.name, row.step) == where]
        return rows[0].ratio if rows else None

    def record(self) -> Result:
        """The result, with a `selftest` field."""
        facts = {
            "planted": self.planted.text,
            "is_fault": self.planted.check is not None,
            "as_it_should_be": self.as_it_should_be,
            "located": self.located,
            **{f"{name}_passes": passes for name, passes in self.usual.items()},
        }
        return self.result.model_copy(update={"selftest": facts})


def plan(settings: Settings, keyword: str | None) -> list[tuple[Planted, Job]]:
    """Grouped by backend, torch first, so that each worker starts once."""
    planned = []
    for function, table in cases.PLANTED.items():
        for planted in table:
            for job in jobs_for([_case(function, planted)], settings):
                if job.backend in axes.installed_backends():
                    own = function is not cases.keras_mlp
                    planned.append((planted, TorchModule.with_own_axes(job) if own else job))
    planned += scripts.plan(planned, settings)
    chosen = {job.id for job in matching([job for _, job in planned], keyword or "")}
    if not chosen:
        raise UsageError(f"-k {keyword!r} matches no job")
    planned.sort(key=lambda pair: (pair[1].backend != "torch", pair[1].backend))
    return [(planted, job) for planted, job in planned if job.id in chosen]


def run(planned: Sequence[tuple[Planted, Job]], timeout: float) -> Iterator[Trial]:
    with (
        contextlib.closing(Executor(timeout)) as executor,
        contextlib.closing(scripts.Runner(timeout)) as runner,
    ):
        for planted, job in planned:
            if job.engine_name == scripts.ENGINE:
                yield Trial(planted, runner.run(planted, job))
                continue
            result = executor.run(job)
            assert result is not None
            usual = {}
            if job.case.name == cases.megatron.__name__ and result.checks:
                try:
                    usual = executor.call(job.backend, _usual_verdicts, job)
                except WorkerError as error:
                    result.notes.append(f"The fixed-tolerance test did not run: {error.summary}")
            yield Trial(planted, result, usual)


def _case(function: object, planted: Planted) -> Case:
    """As `parity run` lists it, so that the result's `reproduce` command works."""
    declared, name = vars(function)["parity_case"], function.__name__  # type: ignore[attr-defined]
    example = declared.examples.index(planted.arguments) if planted.arguments else None
    file = Path(cases.__file__)
    source = Source("function", str(file), name, example)
    op = f"{declared.op}: {planted.text}"
    return Case(file.name, name, label(name, planted.arguments), op, source, declared.options)


def _usual_verdicts(job: Job) -> dict[str, bool]:
    from parity.selftest.baselines import usual_verdicts  # imports torch, so only in the worker

    return usual_verdicts(job)
