"""Keeps the labels in a file, for as long as the generator and torch stay the same."""

import hashlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from effects import GeneratorBug, labelled

HERE = Path(__file__).resolve().parent
SHARED = ("changes", "dumping", "effects", "layers", "plan", "recipe", "script", "sharding")


def fingerprint(half):
    paths = [*(HERE / f"{name}.py" for name in SHARED), *sorted(HERE.glob(f"*_{half}.py"))]
    sources = b"".join(each.read_bytes() for each in paths)
    return hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:12]


def labelled_jobs(half, numbers, folder, workers):
    """A job that shows a bug of the generator is left out."""
    path = folder / f"script-labels-{half}-{fingerprint(half)}.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    known = {job["id"]: job for job in map(json.loads, lines)}
    if missing := [each for each in numbers if each not in known]:
        print(f"Measuring {len(missing)} jobs in float64", file=sys.stderr)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
        try:
            for future in [pool.submit(labelled, half, each) for each in missing]:
                try:
                    job = future.result()
                except GeneratorBug as error:
                    print(f"Generator bug, left out: {error}", flush=True)
                    continue
                known[job["id"]] = job
                with path.open("a") as file:
                    print(json.dumps(job), file=file)
        finally:
            pool.shutdown(cancel_futures=True)
    return [known[each] for each in numbers if each in known]
