"""How time and memory grow, at ten times the cases and at ten times the parameters.

python benchmarks/scaling.py cases torch
python benchmarks/scaling.py parameters jax
"""

import argparse
import contextlib
import gc
import tempfile
import time
from pathlib import Path

from usage import Usage, resident

from parity.core.axes import BACKENDS
from parity.core.jobs import Case, Job, Source
from parity.session.executor import Executor

WIDE = 4096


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


def train(model, dtype):
    import numpy as np

    x = np.ones((8, WIDE), dtype)
    for _ in range(2):
        model.train_on_batch(x, x)


def on_one_device(dtype):
    import keras

    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    model = mlp(WIDE, 4)
    model.compile("adam", "mse")
    train(model, dtype)


def split(world_size, path):
    """What a job asks of its candidate: to train and save, or to load that and train on."""
    from tensor_parallel_keras import TensorParallelKeras

    model = TensorParallelKeras(mlp(WIDE, 4), world_size=world_size)
    model.compile("adam", "mse")
    if resumes := path.exists():
        model.load_weights(path)
        gc.collect()
    train(model, "float32")
    if not resumes:
        model.save_weights(path)


def candidate(world_size, path):
    from parity.frameworks.keras import backends
    from parity.launch.ranks import on_ranks

    if not backends.current().RANKS_ARE_PROCESSES:
        return split(world_size, path)
    with on_ranks(world_size, split, world_size, path):
        return None


def parameters(backend):
    def used(work):
        with contextlib.closing(Executor(timeout=3600)) as executor:
            executor.call(backend, int)  # its start is not timed
            with Usage() as usage:
                work(executor)
        return usage

    small, large = (
        used(lambda executor, width=width: judge(executor, backend, "adam", width=width, depth=4))
        for width in (1296, WIDE)
    )
    for name, usage in (("6.7M", small), ("67M", large)):
        print(f"{name} parameters: {usage}")
    alone = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.weights.h5")
        for name, *call in [
            ("the reference", on_one_device, "float32"),
            ("the twin", on_one_device, "float64"),
            ("the candidate on 2 ranks", candidate, 2, path),
            ("the candidate resumed on 4", candidate, 4, path),
        ]:
            alone.append(used(lambda executor, call=call: executor.call(backend, *call)).peak)
            print(f"{name}, alone: {alone[-1] / 1e9:.1f} GB")
    print(f"time {large.seconds / small.seconds:.1f} times, memory {large.peak / max(alone):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["cases", "parameters"])
    parser.add_argument("backend", choices=BACKENDS)
    options = parser.parse_args()
    {"cases": cases, "parameters": parameters}[options.what](options.backend)
