"""Does a run lose a verdict, or leave a process or a folder, when it is disturbed?

    python benchmarks/kills.py --faults 200

Runs of small jobs on two torch ranks follow each other with `--resume`. At seeded moments a signal
goes to the command, or a worker or rank is killed or made to hang. After each run, every verdict
that was ever printed must be in the report's folder.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from parity.report import read_results

CASES = """
import numpy as np, parity

@parity.case(backend="torch", examples=[{"n": n} for n in range(3, 500)])
def doubling(n=2):
    x = np.linspace(0.5, 1.5, n, dtype="float32")
    return parity.Pair({"x": x}, lambda t: {"y": 2 * t["x"]}, lambda t, world: {"y": t["x"] * 2})
"""
ENDINGS = [("command", name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL")]
FAULTS = [*ENDINGS, ("worker", "SIGKILL"), ("rank", "SIGSTOP"), *[("rank", "SIGKILL")] * 4]


def family_of(folder):
    """Whatever has this temporary folder, even if it has lost its parent."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if str(folder) in " ".join([process.environ().get("TMPDIR", ""), *process.cmdline()]):
                yield process


def victim(run, whom):
    command = psutil.Process(run.pid)
    if whom == "command":
        return command
    worker = next(each for each in command.children() if "parity.processes.serve" in each.cmdline())
    return worker if whom == "worker" else worker.children()[0].children()[-1]  # forked from a copy


def disturbed_run(folder, rng, most, injected, printed):
    command = [sys.executable, "-m", "parity", "run", "cases.py", "--backend", "torch", "-n", "1"]
    run = subprocess.Popen(
        [*command, "--resume", "--timeout", "4"],
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder / "tmp")},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: [
            signal.signal(s, signal.SIG_DFL) for s in (signal.SIGHUP, signal.SIGINT)
        ],
    )
    ended = False
    for line in run.stdout:
        if not (found := re.match(r"\[\d+/\d+\] pass +(\S+)", line)):
            continue
        printed.add(found[1])
        if not ended:
            whom, name = rng.choice(ENDINGS if injected.total() == most - 1 else FAULTS)
            time.sleep(rng.uniform(0, 0.3))
            with contextlib.suppress(psutil.Error, StopIteration, IndexError):  # it has just gone
                victim(run, whom).send_signal(getattr(signal, name))
                injected[f"{name} to the {whom}"] += 1
                ended = whom == "command"
    run.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, injected, printed = random.Random(options.seed), Counter(), set()
    lost, processes, folders, runs = set(), set(), set(), 0
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("cases.py").write_text(CASES)
        (folder / "tmp").mkdir()
        while injected.total() < options.faults:
            disturbed_run(folder, rng, options.faults, injected, printed)
            runs += 1
            deadline = time.monotonic() + 5
            while list(family_of(folder / "tmp")) and time.monotonic() < deadline:
                time.sleep(0.1)
            processes |= {each.pid for each in family_of(folder / "tmp")}
            folders |= set((folder / "tmp").glob("parity-*"))
            kept = read_results(folder / "reports").results
            lost |= printed - {each.id for each in kept if each.status == "pass"}
    for what, count in sorted(injected.items()):
        print(f"{count:4} {what}")
    print(
        f"{injected.total()} faults in {runs} runs: {len(lost)} of {len(printed)} verdicts lost, "
        f"{len(processes)} processes and {len(folders)} folders left"
    )
    raise SystemExit(bool(lost or processes or folders))


if __name__ == "__main__":
    main()
