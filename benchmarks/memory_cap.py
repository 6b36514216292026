"""Loads and trains, on torch, a model whose weights are larger than any rank's memory.

    python benchmarks/memory_cap.py [--ranks 4] [--cap 1250] [--blocks 42] [--width 1024]

Each rank is a process under RLIMIT_DATA, so this needs Linux. That limit leaves out the pages of
files, so the peak resident size, which counts them, must stay under the cap as well. TMPDIR must
be on a disk, with room for the weights once for each rank and twice more. The ranks run with
MALLOC_MMAP_THRESHOLD_ set, or glibc would keep part of each step's freed gradients.
"""

import argparse
import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MB = 10**6
ENVIRONMENT = {"KERAS_TORCH_DEVICE": "cpu", "MALLOC_MMAP_THRESHOLD_": str(MB)}


def build(options):
    import keras
    from keras import layers

    x = inputs = keras.Input((options.width,))
    for _ in range(options.blocks):
        h = layers.Dense(4 * options.width, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(options.width)(h)
    return keras.Model(inputs, x)


def peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / MB


def run_here(options):
    if options.role != "write":
        resource.setrlimit(resource.RLIMIT_DATA, (options.cap * MB, options.cap * MB))
    from parity.processes.startup import start

    start("torch")
    import keras
    import numpy as np

    from tensor_parallel_keras import TensorParallelKeras

    x = np.random.default_rng(0).normal(size=(8, options.width)).astype("float32")
    checkpoint, peaks = options.folder / "first.weights.h5", {"importing": peak()}
    keras.utils.set_random_seed(0 if options.role == "write" else 1)  # so that loading matters
    if options.role != "rank":
        model = build(options)
        if options.role == "write":
            model.save_weights(checkpoint)
        loss = float(np.mean((model.predict_on_batch(x) - x) ** 2))
        return print(json.dumps({"weights": 4 * model.count_params() / MB, "loss": loss}))

    model = TensorParallelKeras(lambda: build(options), world_size=options.ranks)
    peaks["wrapping"] = peak()
    model.load_weights(checkpoint)
    peaks["loading"] = peak()
    model.compile(keras.optimizers.SGD(1e-3), "mse")
    losses = []
    for _ in range(3):
        model.reset_metrics()
        losses.append(float(model.train_on_batch(x, x)))
    peaks["training"] = peak()
    model.save_weights(options.folder / "trained.weights.h5")
    peaks["saving"] = peak()
    print(json.dumps({"peaks": peaks, "losses": losses}))
    sys.modules["torch"].distributed.destroy_process_group()


def launch(role, folder, environments=({},)):
    """What each process has printed last, or else their errors."""
    command = [sys.executable, __file__, *sys.argv[1:], f"--role={role}", f"--folder={folder}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(command, env=os.environ | ENVIRONMENT | env, **options)
        for env in environments
    ]
    try:
        # The others would wait for a rank that has failed.
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
    outputs = [process.communicate() for process in processes]
    if any(codes):
        return "\n".join(error[-2000:] for _, error in outputs)
    return [json.loads(output.splitlines()[-1]) for output, _ in outputs]


def succeeded(results):
    return sys.exit(results) if isinstance(results, str) else results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--cap", type=int, default=1250, help="for each rank, in MB")
    parser.add_argument("--blocks", type=int, default=42)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--role", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        return run_here(options)

    with tempfile.TemporaryDirectory() as folder:
        (whole,) = succeeded(launch("write", folder))
        print(f"Weights: {whole['weights']:.0f} MB. Cap: {options.cap} MB.", flush=True)
        if whole["weights"] <= options.cap:
            sys.exit("The weights fit under the cap. Raise --blocks or lower --cap.")
        plain = launch("plain", folder)
        if not isinstance(plain, str) or not re.search("allocate memory|MemoryError", plain):
            sys.exit(f"The plain build did not run out of memory:\n{plain}")
        print("Built plainly under the cap: out of memory.", flush=True)

        with socket.create_server(("127.0.0.1", 0)) as probe:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        group |= {"WORLD_SIZE": str(options.ranks), "GLOO_SOCKET_IFNAME": "lo"}
        environments = [{**group, "RANK": str(rank)} for rank in range(options.ranks)]
        ranks = succeeded(launch("rank", folder, environments))

    peaks = {stage: max(rank["peaks"][stage] for rank in ranks) for stage in ranks[0]["peaks"]}
    losses = ranks[0]["losses"]
    print(f"On {options.ranks} ranks, each under the cap, the highest resident size so far:")
    for stage, size in peaks.items():
        print(f"  after {stage}: {size:.0f} MB")
    print(f"Loss of the unsplit model: {whole['loss']:.5f}")
    print("Losses in three steps of SGD:", ", ".join(f"{loss:.5f}" for loss in losses))
    if abs(losses[0] / whole["loss"] - 1) > 1e-4 or not losses[0] > losses[1] > losses[2]:
        sys.exit("The loss does not fall from that of the checkpoint.")
    if max(peaks.values()) > options.cap:
        sys.exit("A rank's resident size passed the cap.")


if __name__ == "__main__":
    main()
