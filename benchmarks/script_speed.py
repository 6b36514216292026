"""The whole verdict of `parity script` against running both commands for the same steps.

    python benchmarks/script_speed.py [RANKS]

The script is examples/script_training.py, under DDP. The target is at most 4 times as long.
"""

import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = str(Path(__file__).parents[1] / "examples" / "script_training.py")
REPEATS = 3


def seconds(command):
    started = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - started


def main(ranks="2"):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    reference = [sys.executable, SCRIPT, "--steps", "2"]
    candidate = [*torchrun, "--nproc-per-node", ranks, SCRIPT, "--steps", "2"]
    ratios = []
    with tempfile.TemporaryDirectory() as out:
        verdict = [sys.executable, "-m", "parity", "script", "--out", out]
        verdict += ["--reference", shlex.join(reference), "--candidate", shlex.join(candidate)]
        for _ in range(REPEATS):
            plain, ours = seconds(reference) + seconds(candidate), seconds(verdict)
            ratios.append(ours / plain)
            print(f"both commands {plain:.1f} s, the verdict {ours:.1f} s: {ratios[-1]:.2f} times")
    print(f"median: {statistics.median(ratios):.2f} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
