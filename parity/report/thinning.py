"""Keeps a large run's results.json small, by dropping the passing tensors that say least."""

from collections.abc import Callable, Iterable

from parity.core.results import Result, Results
from parity.core.wording import worst_tensors

MAX_BYTES = 99_000_000
"""For the jobs. It leaves the file under 100 MB, which is the most that GitHub takes."""

# How many passing tensors a passing job keeps, and any other job. The first that fits is used.
_ALLOWANCES = ((None, None), (40, None), (12, None), (6, 200), (3, 60), (1, 12), (0, 0))


def thinned(run: Results, size_of: Callable[[Result], int]) -> Results:
    """A tensor that failed or was inconclusive is never dropped, whatever the size."""
    for of_passes, of_others in _ALLOWANCES:
        jobs = (_thin(job, of_passes if job.status == "pass" else of_others) for job in run.results)
        last = (of_passes, of_others) == _ALLOWANCES[-1]
        if kept := list(jobs) if last else _if_they_fit(jobs, size_of):
            return run.model_copy(update={"results": kept})
    return run


def _if_they_fit(jobs: Iterable[Result], size_of: Callable[[Result], int]) -> list[Result]:
    kept, size = [], 0
    for job in jobs:
        if (size := size + size_of(job)) > MAX_BYTES:
            return []
        kept.append(job)
    return kept


def _thin(job: Result, most: int | None) -> Result:
    if most is None:
        return job
    passing = [tensor for tensor in job.tensors if tensor.status == "pass"]
    closest = set(map(id, worst_tensors(passing, most)))
    tensors = [each for each in job.tensors if each.status != "pass" or id(each) in closest]
    left_out = job.tensors_left_out + len(job.tensors) - len(tensors)
    return job.model_copy(update={"tensors": tensors, "tensors_left_out": left_out})
