"""How time and memory grow, at ten times the cases and at ten times the parameters.

python benchmarks/scaling.py cases torch
python benchmarks/scaling.py parameters jax
"""

import argparse
import contextlib
import time

from usage import Usage, resident

from parity.axes import BACKENDS
from parity.jobs import Case, Job, Source
from parity.workers.executor import Executor


def mlp(width, depth):
    import keras

    stack = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *stack])


def judge(executor, backend, optimizer, **arguments):
    case = Case("", "mlp", "mlp", "mlp", Source("function", __file__, "mlp", arguments=arguments))
    result = executor.run(Job(case, backend, optimizer=optimizer))
    assert result.status == "pass", result


def cases(backend):
    """Fifty widths in turn, so that the first fifty cases are as much work as any other fifty."""
    with contextlib.closing(Executor()) as executor:
        judge(executor, backend, "sgd", width=4, depth=2)
        started, sizes, seconds = time.monotonic(), [], []
        for index in range(500):
            judge(executor, backend, "sgd", width=8 + 4 * (index % 50), depth=2)
            sizes.append(resident())
            seconds.append(time.monotonic() - started)
    for count in (50, 500):
        print(f"{count} cases: {seconds[count - 1]:.0f} s, {max(sizes[:count]) / 1e9:.2f} GB")
    print(f"time {seconds[499] / seconds[49]:.1f} times, memory {max(sizes) / max(sizes[:50]):.2f}")


def train_alone(width, dtype):
    import keras
    import numpy as np

    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    model, x = mlp(width, 4), np.ones((8, width), dtype)
    model.compile("adam", "mse")
    for _ in range(2):
        model.train_on_batch(x, x)


def parameters(backend):
    def used(work):
        with contextlib.closing(Executor(timeout=3600)) as executor:
            executor.call(backend, int)  # its start is not timed
            with Usage() as usage:
                work(executor)
        return usage

    small, large = (
        used(lambda executor, width=width: judge(executor, backend, "adam", width=width, depth=4))
        for width in (1296, 4096)
    )
    for name, usage in (("6.7M", small), ("67M", large)):
        print(f"{name} parameters: {usage.seconds:.0f} s, {usage.peak / 1e9:.1f} GB")
    alone = max(
        used(lambda executor, dtype=dtype: executor.call(backend, train_alone, 4096, dtype)).peak
        for dtype in ("float32", "float64")
    )
    print(f"the hungrier of reference and twin, training alone: {alone / 1e9:.1f} GB")
    print(f"time {large.seconds / small.seconds:.1f} times, memory {large.peak / alone:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["cases", "parameters"])
    parser.add_argument("backend", choices=BACKENDS)
    options = parser.parse_args()
    {"cases": cases, "parameters": parameters}[options.what](options.backend)
