"""What `exact=True` costs beside Megatron's pairs, from a small transformer to a large one.

    KERAS_BACKEND=jax python benchmarks/exact_cost.py [--widths 32,64,128,256,1024]
    KERAS_BACKEND=torch torchrun --nproc-per-node 2 benchmarks/exact_cost.py

The model is that of engine_speed.py, on 2 ranks. The two plans and the plain model take turns at a
step of Adam in one process, and a ratio is the median over the turns. The best gain is the pairs'
speed-up over one core if their CPU time fell evenly on two: at 1 or less they gain nothing.
"""

import argparse
import os
import time

import numpy as np
from engine_speed import BATCH, LENGTH, keras_transformer

from tensor_parallel_keras import TensorParallelKeras


def timed(model, x):
    wall, processor = time.perf_counter(), time.process_time()
    model.train_on_batch(x, x)
    return time.perf_counter() - wall, time.process_time() - processor


def row(width, turns):
    model = keras_transformer(width)
    x = np.random.default_rng(0).normal(size=(BATCH, LENGTH, width)).astype("float32")
    pairs, exact = (TensorParallelKeras(model, 2, exact=each) for each in (False, True))
    # Under torchrun, Keras would make the plain model data-parallel.
    models = [pairs, exact] if "RANK" in os.environ else [pairs, exact, model]
    for each in models:
        each.compile("adam", "mse")
    times = np.array([[timed(each, x) for each in models] for _ in range(2 + turns)])[2:]
    wall, processor = np.median(times[:, 1] / times[:, 0], axis=0)
    gain = f"{np.median(times[:, 2, 1] / (times[:, 0, 1] / 2)):.2f}" if model in models else ""
    size = f"{width} | {model.count_params():,} | {exact.plan.split_fraction:.0%}"
    return f"| {size} | {wall:.2f} | {processor:.2f} | {gain} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", default="32,64,128,256,1024")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    lines = [
        "| Width | Parameters | Split if exact | Exact ÷ pairs | In CPU time | Pairs' best gain |",
        "|---|---|---|---|---|---|",
        *(row(int(width), options.turns) for width in options.widths.split(",")),
    ]
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(lines))


if __name__ == "__main__":
    main()
