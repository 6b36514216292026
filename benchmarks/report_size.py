"""Measures index.html for a large synthetic run: its size, and how soon it can be used.

    python benchmarks/report_size.py [--jobs 10000] [--failing 0.02] [--out DIR]

Every figure in the run is random, so it compresses no better than a real one. The times in the
browser need Chromium and the playwright package.
"""

import argparse
import itertools
import random
import shutil
import tempfile
import time
from pathlib import Path

from parity.core.records import Divergence, HeatMap, TensorResult, WeightPlacement
from parity.core.results import Result, Results
from parity.report import write_reports

CHECKS = ("placement", "forward", "loss", "gradient", "update", "state", "replicas", "checkpoint")
AXES = list(
    itertools.product(
        ("jax", "tensorflow", "torch"), (2, 4), ("float32", "mixed_bfloat16"), ("sgd", "adam")
    )
)


def tensor(rng: random.Random, check: str, name: str, step: int, broken: bool) -> TensorResult:
    floor = 10 ** rng.uniform(-8, -5)
    ratio = 10 ** rng.uniform(3, 6) if broken else rng.lognormvariate(-1.2, 0.45)
    return TensorResult(
        check=check,
        name=name,
        layer=name.split("/")[0],
        step=step,
        status="fail" if broken else "pass",
        shape=(64, 256),
        norm=rng.choice(["2-norm", "max norm"]),
        gap=ratio * floor,
        floor=floor,
        ratio=ratio,
        sensitivity=10 ** rng.uniform(-6.5, -5),
        max_abs=ratio * floor * rng.random(),
        max_abs_index=(rng.randrange(64), rng.randrange(256)),
        max_rel=10 ** rng.uniform(-6, -2),
        max_rel_index=(rng.randrange(64), rng.randrange(256)),
        cosine=1 - rng.random() * (0.3 if broken else 1e-12),
    )


def measurements(rng: random.Random, broken: bool) -> dict:
    """The bulky fields of a model of 3 to 21 layers, which has 44 to 296 tensors."""
    layers = [f"dense_{i}" for i in range(rng.randint(3, 21))]
    weights = [f"{layer}/{name}" for layer in layers for name in ("kernel", "bias")]
    order = [("forward", layer) for layer in layers] + [("loss", "loss")]
    order += [("gradient", weight) for weight in reversed(weights)]
    order += [(check, weight) for check in ("update", "state") for weight in weights]
    onset = len(layers) + 4 if broken else len(order)
    tensors = [
        tensor(rng, check, name, step, i >= onset)
        for step in (1, 2)
        for i, (check, name) in enumerate(order)
    ]
    failed = [t for t in tensors if t.status == "fail"]
    for t in failed[1:]:
        t.downstream = True
    for t in failed[:3]:
        values = [[rng.random() * (1 if c >= 16 else 1e-6) for c in range(32)] for _ in range(32)]
        t.heat_map = HeatMap(
            rows="axis 0", columns="axis 1", shape=(64, 256), values=values, column_boundaries=[128]
        )
    measured = {t.check: [u for u in tensors if u.check == t.check] for t in tensors}
    fields = {
        "status": "fail" if broken else "pass",
        "checks": dict.fromkeys(CHECKS, "pass") | {t.check: "fail" for t in failed},
        "ratios": {check: max(t.ratio for t in ts) for check, ts in measured.items()},
        "sensitivity": {check: max(t.sensitivity for t in ts) for check, ts in measured.items()},
        "drift": [10 ** rng.uniform(-8, -7) for _ in range(2)],
        "plan": [
            WeightPlacement(
                name=w,
                shape=(64, 256),
                state="split",
                local_shapes=[(64, 128)] * 2,
                reason="column",
            )
            for w in weights
        ],
    }
    if failed:
        t = failed[0]
        fields["first_divergence"] = Divergence(check=t.check, tensor=t.name, step=1)
        fields["message"] = f"gradient of {t.name} differs: gap {t.gap:.3g}, floor {t.floor:.3g}."
        fields["diagnosis"] = ["The error lies in the shard of rank 1."]
    return fields | {"tensors": tensors}


def synthetic_run(jobs: int, failing: float) -> Results:
    rng = random.Random(0)
    # Jobs take turns at these to save memory. There are more than a compressed chunk has jobs.
    pools = {
        broken: itertools.cycle([measurements(rng, broken) for _ in range(min(jobs, 211))])
        for broken in (False, True)
    }
    results = []
    for i in range(jobs):
        backend, world_size, dtype, optimizer = AXES[i % len(AXES)]
        case = i // len(AXES)
        axes = f"{backend}-tensor-parallel-{world_size}-{dtype}-{optimizer}-auto"
        results.append(
            Result(
                id=f"layers.py::case_{case}[units={case % 97}]-{axes}",
                op=f"Operation{case // 3}",
                case=f"case_{case}",
                backend=backend,
                engine="tensor-parallel",
                world_size=world_size,
                dtype=dtype,
                optimizer=optimizer,
                mode="auto",
                seed=0,
                steps=2,
                k=4,
                split_fraction=rng.uniform(0.9, 1),
                collectives={"all-reduce": rng.randint(1, 9)},
                seconds=rng.uniform(1, 9),
                reproduce=f"parity run layers.py -k 'case_{case}[units={case % 97}]-{axes}'",
                **next(pools[rng.random() < failing]),
            )
        )
    return Results(results=results)


def time_in_browser(page_file: Path) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        busy = 0.0
        for action, act, sign in [
            ("load the page", lambda: page.goto(page_file.resolve().as_uri()), "#matrix .cell"),
            ("open a cell", lambda: page.locator("#matrix .cell").nth(4).click(), ".tensors"),
        ]:
            start, before = time.perf_counter(), busy
            act()
            page.locator(sign).first.wait_for()
            seconds = time.perf_counter() - start
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            busy = next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")
            print(f"{action}: {seconds:.2f} s, with {busy - before:.2f} s of the page's own CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--failing", type=float, default=0.02, help="the share of jobs that fail")
    parser.add_argument("--out", type=Path, help="keep the report here")
    arguments = parser.parse_args()

    run = synthetic_run(arguments.jobs, arguments.failing)
    print(f"{len(run.results):,} jobs, {sum(len(r.tensors) for r in run.results):,} tensors")
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        start = time.process_time()
        write_reports(run, out)
        print(f"write every format: {time.process_time() - start:.1f} s of CPU")
        for name in ("index.html", "results.json"):
            print(f"{name}: {(out / name).stat().st_size / 1e6:.1f} MB")
        time_in_browser(out / "index.html")


if __name__ == "__main__":
    main()
