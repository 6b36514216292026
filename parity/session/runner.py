"""Spreads jobs over executors."""

import contextlib
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from parity.core.errors import UsageError
from parity.core.jobs import Job
from parity.core.results import Result
from parity.processes.inputs import Inputs
from parity.session.executor import Executor

SILENCE = 30.0
"""In seconds."""


@dataclass(frozen=True)
class Finished:
    job: Job
    result: Result | None
    """None if the job's axes did not apply to its subject."""
    bad_input: bool = False
    """The result is an `error` that is due to a bad input file."""
    inputs: Inputs = field(default_factory=Inputs)


def run_jobs(
    jobs: Sequence[Job],
    executors: Sequence[Executor],
    tell: Callable[[str], None] = lambda text: None,
) -> Generator[Finished, None, None]:
    """Yields jobs as they finish. The executors are closed at the end, or when the caller stops.

    An executor takes its next job only once the caller has dealt with its last, so that a job
    which ends the whole run costs no verdict. While none finishes, `tell` is told where the long
    ones are.
    """
    waiting: dict[str, deque[Job]] = {}
    for job in jobs:
        waiting.setdefault(job.backend, deque()).append(job)
    finished: queue.SimpleQueue[tuple[Finished, Executor] | BaseException] = queue.SimpleQueue()
    may_go_on = {each: threading.Semaphore(0) for each in executors}
    lock = threading.Lock()
    serving: dict[Executor, str] = {}

    def take(executor: Executor) -> Job | None:
        """Changing backend costs a new worker: stay, or else go where there is most left each."""
        with lock:
            backend = serving.get(executor, executor.backend or "")
            if not waiting.get(backend):
                busy = Counter(serving.values())
                share = {
                    name: len(left) / (1 + busy[name]) for name, left in waiting.items() if left
                }
                if not share:
                    return None
                backend = max(share, key=share.__getitem__)
            serving[executor] = backend
            return waiting[backend].popleft()

    def serve(executor: Executor) -> None:
        try:
            while job := take(executor):
                finished.put((run_one(job, executor), executor))
                may_go_on[executor].acquire()
        except BaseException as error:
            finished.put(error)
        finally:
            executor.close()

    def next_finished() -> tuple[Finished, Executor] | BaseException:
        while True:
            with contextlib.suppress(queue.Empty):
                return finished.get(timeout=SILENCE)
            for text in filter(None, (each.whereabouts(after=SILENCE / 2) for each in executors)):
                tell(text)

    threads = [threading.Thread(target=serve, args=(each,), daemon=True) for each in executors]
    for thread in threads:
        thread.start()
    try:
        for _ in jobs:
            if isinstance(item := next_finished(), BaseException):
                raise item
            yield item[0]
            may_go_on[item[1]].release()
    finally:
        with lock:
            waiting.clear()
        for semaphore in may_go_on.values():
            semaphore.release()
        for thread in threads:
            while thread.is_alive():  # it may be just starting a worker
                for each in executors:
                    each.kill()
                thread.join(0.05)


def run_one(job: Job, executor: Executor) -> Finished:
    try:
        return Finished(job, executor.run(job), inputs=executor.inputs)
    except UsageError as error:
        return Finished(job, job.result("error", message=str(error)), bad_input=True)
