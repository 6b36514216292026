"""How often does the judge fail, or fail to see, a model that is right? This is what fixes k.

    python benchmarks/false_alarms.py --runs torch=1850,jax=100,tensorflow=100

Each run has its own seed, and a world size, dtype and optimizer drawn at random. One in five is a
model from hard_cases.py, and the rest go round the catalogue's Keras cases. Results are appended to
a log, so that a study can be stopped and taken up again.
"""

import argparse
import itertools
import random
from collections import Counter
from pathlib import Path

import numpy as np

from parity.core.jobs import Job
from parity.core.mesh import Mesh
from parity.core.records import FAILING
from parity.core.results import Result
from parity.processes.capacity import affordable_executors
from parity.session.executor import Executor
from parity.session.runner import run_jobs
from parity.session.selection.targets import CATALOGUE, cases_of

DTYPES = {"float32": 4, "mixed_bfloat16": 1, "mixed_float16": 1}
NUMERICAL = ("forward", "loss", "gradient", "update", "state")


def study(runs, executor):
    lister = next(iter(runs))
    hard = cases_of([str(Path(__file__).with_name("hard_cases.py"))], executor, lister)
    ordinary = [c for c in cases_of([str(CATALOGUE)], executor, lister) if not c.options.engines]
    for backend, count in runs.items():
        rng = random.Random(backend)
        able = [each for each in ordinary if backend in (each.options.backends or [backend])]
        pools = [itertools.cycle(rng.sample(each, len(each))) for each in (able, hard)]
        for seed in range(1, count + 1):
            yield Job(
                next(pools[seed % 5 == 0]),
                backend,
                mesh=Mesh.of_size(rng.choice((2, 2, 3, 4))),
                dtype=rng.choices(list(DTYPES), list(DTYPES.values()))[0],
                optimizer=rng.choice(("sgd", "adam")),
                seed=seed,
                checkpoint=False,
                must_split=False,
            )


def summarise(results):
    print("| dtype | runs | false alarms | checks inconclusive | gap ÷ floor: median, 99%, most |")
    print("|---|---|---|---|---|")
    for dtype in DTYPES:
        judged = [each for each in results if each.dtype == dtype and each.checks]
        if not judged:
            continue
        checks = Counter(s for each in judged for c, s in each.checks.items() if c in NUMERICAL)
        ratios = np.quantile([max(each.ratios.values()) for each in judged], [0.5, 0.99, 1])
        print(
            f"| {dtype} | {len(judged)} | {sum(each.status == 'fail' for each in judged)} "
            f"| {checks['inconclusive'] / checks.total():.1%} "
            f"| {', '.join(f'{each:.2f}' for each in ratios)} |"
        )
    print("\nJudged, by backend:", dict(Counter(each.backend for each in results if each.checks)))
    print("Not judged:", dict(Counter(each.status for each in results if not each.checks)))
    for each in results:
        if each.status in FAILING:
            print(f"\n{each.status}: {each.message}\n{each.reproduce}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", default="torch=1850,jax=100,tensorflow=100")
    parser.add_argument("--log", type=Path, default=Path("reports/false-alarms.jsonl"))
    parser.add_argument("-n", type=int, default=affordable_executors(), help="workers")
    options = parser.parse_args()
    runs = {name: int(n) for name, n in (each.split("=") for each in options.runs.split(","))}

    options.log.parent.mkdir(parents=True, exist_ok=True)
    with options.log.open("a+", encoding="utf-8") as log:
        log.seek(0)
        results = [Result.model_validate_json(line) for line in log]
        done = {(each.backend, each.seed) for each in results}
        executors = [Executor() for _ in range(options.n)]
        jobs = [job for job in study(runs, executors[0]) if (job.backend, job.seed) not in done]
        for finished in run_jobs(jobs, executors):
            results.append(finished.result)
            print(
                finished.result.model_dump_json(exclude={"tensors", "plan"}), file=log, flush=True
            )
    summarise(results)


if __name__ == "__main__":
    main()
