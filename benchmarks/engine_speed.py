"""Times a transformer's training step: our engine, the alternatives, and one core alone.

    python benchmarks/engine_speed.py [--backend jax,torch] [--width 1024] [--rounds 5]

Each contender runs in fresh processes that are pinned to one core for each rank, so this needs
Linux and two idle cores. The contenders take turns, and a figure is the median over the rounds of
the median step of Adam, after two steps of warming up.
"""

import argparse
import importlib.util
import os
import socket
import statistics
import subprocess
import sys
import time

BLOCKS, HEADS, BATCH, LENGTH = 2, 8, 4, 64
ALONE, OURS, KERAS, TORCH = "one core", "ours", "ModelParallel", "parallelize_module"
TORCH_ALONE = "plain torch, one core"
CONTENDERS = {
    "jax": [ALONE, OURS, KERAS],
    "tensorflow": [ALONE, OURS],
    "torch": [ALONE, OURS, KERAS, TORCH_ALONE, TORCH],
}
MEGATRON_LAYOUT = {
    ".*(query|key|value)/kernel": (None, "model", None),
    ".*(query|key|value)/bias": ("model", None),
    ".*attention_output/kernel": ("model", None, None),
    ".*up_[0-9]+/kernel": (None, "model"),
    ".*up_[0-9]+/bias": ("model",),
    ".*down_[0-9]+/kernel": ("model", None),
}


def keras_transformer(width):
    import keras
    from keras import layers

    x = inputs = keras.Input((LENGTH, width))
    for block in range(BLOCKS):
        h = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(HEADS, width // HEADS)(h, h)
        h = layers.Dense(4 * width, "gelu", name=f"up_{block}")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width, name=f"down_{block}")(h)
    return keras.Model(inputs, x)


def keras_step(backend, contender, width, x):
    from parity.processes.startup import start

    start(backend)
    import keras

    from tensor_parallel_keras import TensorParallelKeras

    if contender == KERAS:
        distribution = keras.distribution
        if "RANK" in os.environ:
            distribution.initialize()
        mesh = distribution.DeviceMesh((1, 2), ["batch", "model"], distribution.list_devices()[:2])
        layout = distribution.LayoutMap(mesh)
        for pattern, axes in MEGATRON_LAYOUT.items():
            layout[pattern] = axes
        distribution.set_distribution(distribution.ModelParallel(layout_map=layout))
    model = keras_transformer(width)
    if contender == KERAS:
        # Keras passes over a pattern that matches nothing, which would leave the model whole.
        laid_out = sum(layout[weight.path] is not None for weight in model.weights)
        assert laid_out == 10 * BLOCKS, laid_out
    if contender == OURS:
        model = TensorParallelKeras(model, world_size=2, exact=False)
    model.compile("adam", "mse")
    return lambda: model.train_on_batch(x, x)


def torch_step(width, x):
    """The same architecture in plain PyTorch."""
    import torch
    from torch import nn
    from torch.distributed.tensor import parallel

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
            self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            h = self.first(x)
            heads = [
                project(h).unflatten(-1, (-1, width // HEADS)).transpose(1, 2)
                for project in (self.query, self.key, self.value)
            ]
            h = nn.functional.scaled_dot_product_attention(*heads)
            x = x + self.out(h.transpose(1, 2).flatten(2))
            return x + self.down(nn.functional.gelu(self.up(self.second(x))))

    plan = {name: parallel.ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    if "RANK" in os.environ:
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for block in model:
            parallel.parallelize_module(block, mesh, plan)
    optimizer, x = torch.optim.Adam(model.parameters()), torch.from_numpy(x)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def time_here(options):
    os.sched_setaffinity(0, options.cores)  # before any framework counts them
    import numpy as np

    x = np.random.default_rng(0).normal(size=(BATCH, LENGTH, options.width)).astype("float32")
    if options.contender in (TORCH, TORCH_ALONE):
        step = torch_step(options.width, x)
    else:
        step = keras_step(options.backend, options.contender, options.width, x)
    seconds = []
    for _ in range(2 + options.steps):
        started = time.perf_counter()
        loss = float(step())
        seconds.append(time.perf_counter() - started)
    assert np.isfinite(loss)
    print(statistics.median(seconds[2:]))
    if "RANK" in os.environ:
        sys.modules["torch"].distributed.destroy_process_group()


def time_apart(backend, contender, options):
    alone = contender in (ALONE, TORCH_ALONE)
    cores = sorted(os.sched_getaffinity(0))[: 1 if alone else 2]
    launches = [(cores, {})]
    if backend == "torch" and not alone:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        group |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        launches = [([core], {**group, "RANK": str(rank)}) for rank, core in enumerate(cores)]

    command = [sys.executable, __file__, f"--backend={backend}", f"--contender={contender}"]
    command += [f"--width={options.width}", f"--steps={options.steps}", "--cores"]
    processes = [
        subprocess.Popen(
            [*command, *map(str, own)],
            env={**os.environ, **env, "OMP_NUM_THREADS": str(len(own)), "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for own, env in launches
    ]
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    if any(process.returncode for process in processes):
        sys.exit(f"{contender} failed on {backend}:\n{outputs[0][1][-3000:]}")
    return max(float(output.split()[-1]) for output, _ in outputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default=",".join(filter(importlib.util.find_spec, CONTENDERS)))
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--cores", type=int, nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return time_here(options)
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("two cores are needed")
    if unknown := set(options.backend.split(",")) - CONTENDERS.keys():
        parser.error(f"unknown backend: {', '.join(unknown)}")

    print(f"{BLOCKS} blocks of width {options.width}, {BATCH} sequences of {LENGTH}, 2 ranks\n")
    print("| Backend | Contender | Step (ms) | Speed-up over one core | Our time ÷ its time |")
    print("|---|---|---|---|---|")
    for backend in options.backend.split(","):
        names = CONTENDERS[backend]
        rounds = [
            {n: time_apart(backend, n, options) for n in names} for _ in range(options.rounds)
        ]
        times = {name: statistics.median(each[name] for each in rounds) for name in names}
        for name, seconds in times.items():
            alone = times[TORCH_ALONE if name in (TORCH, TORCH_ALONE) else ALONE]
            ratios = f"{alone / seconds:.2f} | {times[OURS] / seconds:.2f}"
            print(f"| {backend} | {name} | {1000 * seconds:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
