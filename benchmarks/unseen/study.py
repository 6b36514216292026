"""How often is the judge wrong on random programs that its rules were not tuned on?

    python benchmarks/unseen/study.py --half tuning --share 0.1

The two halves share no operation and no seed. Tune on `tuning` only: `unseen` is out of sample for
as long as nobody who changes the judge reads ops_unseen.py, or which of its runs go wrong.
"""

import argparse
import contextlib
import json
import signal
import sys
from pathlib import Path

import torch
from plan import FIRST_SEED, JOBS, GeneratorBug, planned
from tables import summarise

from parity.session.executor import Executor
from parity.session.runner import run_jobs


class TwoWorkers:
    """An executor that runs one job at a time, and keeps those that train in a worker of their own.

    `torch.optim` imports so much that every later job in the same worker takes half as long again.
    """

    backend = "torch"

    def __init__(self):
        self.executors = {"function": Executor(), "training": Executor()}

    def run(self, job):
        result = (executor := self.executors[job.case.op]).run(job)
        self.inputs = executor.inputs
        return result

    def kill(self):
        for each in self.executors.values():
            each.kill()

    def close(self):
        for each in self.executors.values():
            each.close()


def record_of(facts, result):
    return facts | {
        "status": result.status,
        "checks": result.checks,
        "message": result.message,
        "diagnosis": result.diagnosis,
        "ratio": max(result.ratios.values(), default=0.0),
        "seconds": result.seconds,
    }


def judged(half, seeds, workers):
    """Yields each seed's record and result. A seed that shows a generator bug is not judged."""
    jobs, facts = [], {}
    for seed in seeds:
        try:
            job, facts[seed] = planned(half, seed)
        except GeneratorBug as error:
            print(f"Generator bug, left out: {error}", flush=True)
        else:
            jobs.append(job)
    with contextlib.closing(run_jobs(jobs, [TwoWorkers() for _ in range(workers)])) as running:
        for finished in running:
            yield record_of(facts[finished.job.seed], finished.result), finished.result


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--half", choices=list(FIRST_SEED), required=True)
    parser.add_argument("--share", type=float, default=1.0, help=f"of the {JOBS} jobs")
    parser.add_argument("-n", type=int, default=2, help="workers")
    parser.add_argument("--out", type=Path, help="by default reports/study-HALF.jsonl")
    parser.add_argument("--only", type=int, metavar="SEED", help="print this job's full result")
    options = parser.parse_args()
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    first, most = FIRST_SEED[options.half], FIRST_SEED["unseen"]
    if options.only is not None:
        if not first <= options.only < first + most:
            parser.error(f"the seeds of {options.half} are {first} to {first + most - 1}")
        for record, result in judged(options.half, [options.only], 1):
            print(json.dumps(record, indent=2), result, *result.notes, result.details, sep="\n")
        return

    seeds = range(first, first + min(most, round(JOBS * options.share)))
    out = options.out or Path(f"reports/study-{options.half}.jsonl")
    out.parent.mkdir(parents=True, exist_ok=True)
    records = []
    with (
        out.open("w", encoding="utf-8") as log,
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(judged(options.half, seeds, options.n)) as running,
    ):
        for record, _ in running:
            records.append(record)
            print(json.dumps(record), file=log, flush=True)
            if len(records) % 200 == 0:
                print(f"{len(records)} of {len(seeds)}", file=sys.stderr)
    print(f"## {options.half}: {len(records)} of {len(seeds)} jobs")
    summarise(records)


if __name__ == "__main__":
    main()
