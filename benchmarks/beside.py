"""Runs one command on an earlier commit and then on the working tree, each with a cold cache.

    python benchmarks/beside.py f4c3904 -m parity run --out /tmp/report
    python benchmarks/beside.py f4c3904 benchmarks/pretrained.py smollm2-transformers torch

What follows the commit is given to Python, in the root of each tree.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from usage import Usage

ROOT = Path(__file__).resolve().parents[1]


def measured(tree, arguments):
    for package in ("parity", "tensor_parallel_keras"):
        compileall.compile_dir(Path(tree, package), quiet=1)
    with tempfile.TemporaryDirectory() as cache, Usage() as usage:
        models = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        env = {**os.environ, "PYTHONPATH": str(tree), "XDG_CACHE_HOME": cache, "HF_HOME": models}
        subprocess.run([sys.executable, *arguments], cwd=tree, env=env, check=True)
    return usage


def main(commit, *arguments):
    with tempfile.TemporaryDirectory() as earlier:
        files = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=files, check=True)
        before = measured(earlier, arguments)
    now = measured(ROOT, arguments)
    print(f"{commit}: {before}\nnow: {now}")
    print(f"time {now.seconds / before.seconds:.2f} times, memory {now.peak / before.peak:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
