"""Our whole verdict against the loop that people write by hand, on the same models and cores.

    python benchmarks/harness_speed.py [jax] [torch]

The baseline builds each of the founding models twice, once under Keras' `ModelParallel`, calls
`predict` and `train_on_batch` on both, and uses `allclose`: one process on jax, and one `torchrun`
on torch. Both sides' times include starting their processes.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases"


def by_hand():
    import runpy

    if os.environ["KERAS_BACKEND"] == "jax":
        os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    import keras
    import numpy as np

    if os.environ["KERAS_BACKEND"] == "torch":
        keras.distribution.initialize()
    devices = keras.distribution.list_devices()[:2]
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], devices)
    layout = keras.distribution.LayoutMap(mesh)
    layout[r".*dense[_\d]*/kernel"] = (None, "model")
    layout[r".*(query|key|value)/kernel"] = (None, "model", None)
    layout[r".*attention_output/kernel"] = ("model", None, None)
    layout[r".*embeddings"] = (None, "model")
    # The empty layout keeps Keras from wrapping the whole model in DistributedDataParallel.
    parallel, unsharded = (
        keras.distribution.ModelParallel(layout_map=each, auto_shard_dataset=False)
        for each in (layout, keras.distribution.LayoutMap(mesh))
    )

    sys.path.append(str(CASES))
    for build in runpy.run_path(str(CASES / "founding.py")).values():
        if not hasattr(build, "parity_case"):
            continue
        seen = []
        for distribution in (unsharded if "RANK" in os.environ else None, parallel):
            keras.distribution.set_distribution(distribution)
            keras.utils.set_random_seed(0)
            subject = build()
            model, size = getattr(subject, "model", subject), getattr(subject, "batch_size", 8)
            rng, spec = np.random.default_rng(0), model.inputs[0]
            x = rng.uniform(0, 9, (size, *spec.shape[1:])).astype(spec.dtype)
            model.compile("sgd", getattr(subject, "loss", None) or "mse")
            output = model.predict(x, verbose=0)
            loss = model.train_on_batch(x, rng.random(output.shape, np.float32))
            seen.append([output, loss, *model.get_weights()])
        print(build.__name__, all(np.allclose(a, b, atol=1e-5) for a, b in zip(*seen, strict=True)))


def seconds(command, **env):
    started = time.monotonic()
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout[-3000:] + done.stderr[-3000:])
    return time.monotonic() - started


def main(backends):
    for backend in backends:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        command = [sys.executable, *(launcher if backend == "torch" else []), __file__, "--by-hand"]
        baseline = seconds(command, KERAS_BACKEND=backend, GLOO_SOCKET_IFNAME="lo")
        print(f"{backend}: by hand {baseline:.0f} s")
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "parity", "run", "--backend", backend, "--out", folder]
            command += ["-k", "founding.py", "--world-size", "2", "--optimizer", "sgd"]
            for run in ("cold cache", "second run") if backend == "jax" else ("",):
                ours = seconds(command, XDG_CACHE_HOME=folder)
                print(
                    f"{backend}: ours {ours:.0f} s, {ours / baseline:.2f} times {run}", flush=True
                )


if __name__ == "__main__":
    by_hand() if "--by-hand" in sys.argv else main(sys.argv[1:] or ["jax", "torch"])
