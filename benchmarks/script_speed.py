"""What a verdict of `parity script` costs, beside running both commands for the same two steps.

    python benchmarks/script_speed.py [ROW ...]

The rows are those of docs/performance.md: large, tokens, fsdp, trainer, keras and second.
"""

import re
import shlex
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from usage import Usage

ROOT = Path(__file__).resolve().parents[1]
GPT, GPT_BYTES = ROOT / "benchmarks/scripts/gpt.py", 4 * 67_792_896


def torchrun(ranks, *words):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return shlex.join([*launcher, "--nproc-per-node", str(ranks), *map(str, words)])


def plainly(*commands):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for each in commands:
            subprocess.run(each, shell=True, check=True, capture_output=True, cwd=folder)
    return time.monotonic() - started


def verdict(reference, *candidates):
    """What it used, and when each line of its output came."""
    words = [sys.executable, "-m", "parity", "script", "--timeout", "900", "--strict"]
    words += ["--reference", reference, *(w for each in candidates for w in ("--candidate", each))]
    with (
        tempfile.TemporaryDirectory() as folder,
        Usage() as usage,
        subprocess.Popen(words, stdout=subprocess.PIPE, text=True, cwd=folder) as process,
    ):
        lines = [(time.monotonic(), line) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    return usage, [(at, line) for at, line in lines if re.match(r"\[ *\d+ s\] \w|pass: ", line)]


def beside_both(*words, on_two=()):
    sides = torchrun(1, *words), torchrun(2, *words, *on_two)
    plain, (usage, _) = plainly(*sides), verdict(*sides)
    text = f"both commands {plain:.1f} s, the verdict {usage.seconds:.1f} s"
    return f"{text}: {usage.seconds / plain:.1f} times", usage


def of_the_gpt(*words, on_two=()):
    text, usage = beside_both(GPT, *words, on_two=on_two)
    return f"{text}; TMPDIR peaks at {usage.disk / GPT_BYTES:.1f} times the weights"


def keras():
    script = shlex.join([sys.executable, str(ROOT / "tests/script/keras_training.py"), "jax"])
    _, lines = verdict(script, f"{script} model-parallel")
    first, *later = (
        b - a
        for (a, line), (b, _) in pairwise(lines)
        if "the reference," in line or line.endswith("the reference\n")
    )
    mean = sum(later) / len(later)
    return f"the first run {first:.1f} s, a further one {mean:.1f} s: {mean / first:.2f} times"


def second():
    _, lines = verdict(torchrun(1, GPT), torchrun(2, GPT), torchrun(2, GPT, "--fsdp"))
    ends = [at for at, line in lines if line.startswith("pass: ")]
    spans = ((b - a, line) for (a, line), (b, _) in pairwise(lines) if a > ends[0])
    own = sum(seconds for seconds, line in spans if "Running the reference" not in line)
    text = f"its job {ends[1] - ends[0]:.1f} s, its own runs and the judging {own:.1f} s"
    return f"{text}: {(ends[1] - ends[0]) / own:.1f} times"


ROWS = {
    "large": of_the_gpt,
    "tokens": lambda: of_the_gpt("--tokens", 5120),
    "fsdp": lambda: of_the_gpt(on_two=["--fsdp"]),
    "trainer": lambda: beside_both(ROOT / "benchmarks/scripts/trainer.py")[0],
    "keras": keras,
    "second": second,
}

if __name__ == "__main__":
    for row in sys.argv[1:] or ROWS:
        print(f"{row}: {ROWS[row]()}", flush=True)
