"""How often is the judge wrong on generated training scripts that it was not tuned on?

    python benchmarks/unseen_scripts/study.py --half tuning --sample 60

The two halves share a skeleton, but no seed, part, rewrite or mutant. Tune on `tuning` only:
`unseen` is out of sample for as long as nobody who changes the judge reads the files *_unseen.py,
its records or labels, or which of its jobs go wrong.
"""

import argparse
import contextlib
import json
import random
import signal
import sys
from pathlib import Path

import torch
from judging import judged
from labels import labelled_jobs
from plan import FIRST_ID, JOBS, ids_of
from tables import describe, summarise


def numbers(text):
    return [int(each) for each in text.split(",")]


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--half", choices=list(FIRST_ID), required=True)
    parser.add_argument("--sample", type=int, default=JOBS, metavar="N", help="the first N jobs")
    parser.add_argument("--faulty", type=int, metavar="N", help="a seeded sample of N mutants")
    parser.add_argument("--only", type=numbers, metavar="ID,...", help="print these in full")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, help="by default reports/script-study-HALF.jsonl")
    options = parser.parse_args()
    ids = ids_of(options.half)
    if options.sample < 1 or options.workers < 1:
        parser.error("--sample and --workers must be at least 1")
    if options.faulty is not None and not 1 <= options.faulty <= JOBS // 2:
        parser.error(f"--faulty must be from 1 to {JOBS // 2}")
    if any(each not in ids for each in options.only or ()):
        parser.error(f"the jobs of {options.half} are {ids[0]} to {ids[-1]}")
    return options


def main():
    options = parse()
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    wanted = options.only or ids_of(options.half)[: options.sample]
    if options.faulty:
        wanted = random.Random(0).sample(ids_of(options.half)[1::2], options.faulty)
    name = f"script-study-{options.half}{'-only' if options.only else ''}.jsonl"
    out = options.out or Path("reports", name)
    out.parent.mkdir(parents=True, exist_ok=True)
    jobs, records = labelled_jobs(options.half, wanted, out.parent, options.workers), []
    with (
        out.open("w", encoding="utf-8") as log,
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(judged(jobs, options.workers)) as running,
    ):
        for record in running:
            records.append(record)
            print(json.dumps(record), file=log, flush=True)
            if options.only:
                lines = [describe(record), *record["notes"], *record["diagnosis"]]
                print(*lines, record["details"], sep="\n", flush=True)
            elif len(records) % 50 == 0:
                print(f"{len(records)} of {len(jobs)}", file=sys.stderr)
    print(f"## {options.half}: {len(records)} of {len(wanted)} jobs")
    summarise(records, lists_wrong=options.half == "tuning" and not options.only)


if __name__ == "__main__":
    main()
