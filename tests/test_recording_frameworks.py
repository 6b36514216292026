"""`parity.record` on each framework's tensors, and the examples."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import parity
from parity.core.errors import UsageError
from parity.traces.comparing import compare_traces

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.on_backends
def test_bfloat16_tensors_and_variables_are_recorded_and_nudged(backend, tmp_path):
    import keras
    import ml_dtypes

    x = np.random.default_rng(0).standard_normal((4, 4)).astype(ml_dtypes.bfloat16)
    with parity.record(tmp_path / "a") as trace:
        for _ in trace.runs():
            tensor = trace.nudge(keras.ops.convert_to_tensor(x))
            assert keras.ops.is_tensor(tensor)
            variable = keras.Variable(tensor, dtype="bfloat16")
            trace.add("x", variable)
            variable.assign(variable * 0)
    with parity.record(tmp_path / "b") as trace:
        trace.add("x", x)
    result = compare_traces(tmp_path / "a", tmp_path / "b")
    assert (result.status, result.dtype, result.tensors[0].gap) == ("pass", "mixed_bfloat16", 0)


@pytest.mark.on_backends("jax")
def test_sharded_jax_arrays_are_recorded_whole(backend, tmp_path):
    import jax

    x = np.random.default_rng(0).standard_normal((4, 4), "float32")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "model")))
    with parity.record(tmp_path / "a") as trace:
        for _ in trace.runs():
            nudged = trace.nudge(sharded)
            assert nudged.sharding == sharded.sharding
            trace.add("x", nudged)
    with parity.record(tmp_path / "b") as trace:
        trace.add("x", x)
        with pytest.raises(UsageError, match="it is being traced"):
            jax.jit(lambda y: trace.add("y", y))(x)
    assert compare_traces(tmp_path / "b", tmp_path / "a", atol=0).checks == {
        "forward": "pass",
        "replicas": "pass",
    }


@pytest.mark.on_backends("torch")
def test_dtensors_are_gathered_on_real_ranks(backend, tmp_path):
    from parity.launch.ranks import on_ranks

    x = np.random.default_rng(0).standard_normal((5, 4), "float32")

    def script():
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (2,))
        tensor = distribute_tensor(torch.tensor(x, requires_grad=True), mesh, [Shard(0)])
        with parity.record(tmp_path / "b") as trace:
            for _ in trace.runs(3):
                nudged = trace.nudge(tensor)
                assert nudged.placements == tensor.placements
                trace.add("x", nudged)

    with on_ranks(2, script), parity.record(tmp_path / "a") as trace:
        trace.add("x", x)
    result = compare_traces(tmp_path / "a", tmp_path / "b", atol=0)
    assert (result.status, result.world_size, result.backend) == ("pass", 2, "torch")
    assert compare_traces(tmp_path / "b", tmp_path / "a").status == "pass"


@pytest.mark.on_backends("torch")
def test_the_torchrun_example(backend, tmp_path):
    example = EXAMPLES / "record_torch.py"
    train = runpy.run_path(str(example))["train"]
    with parity.record(tmp_path / "a") as trace:
        for _ in trace.runs():
            train(trace)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {**os.environ, "GLOO_SOCKET_IFNAME": interface}
    subprocess.run([*torchrun, *loopback, example, tmp_path / "b"], check=True, env=env)
    assert compare_traces(tmp_path / "a", tmp_path / "b").checks == dict.fromkeys(
        ["forward", "loss", "gradient", "replicas"], "pass"
    )


@pytest.mark.on_backends
def test_the_keras_example_matches_numpy(backend, tmp_path):
    runpy.run_path(str(EXAMPLES / "record_keras.py"))["main"](tmp_path / "a")

    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((16, width), "float32") for width in (8, 4))
    weights = [rng.standard_normal(s, "float32") / 4 for s in [(8, 16), 16, (16, 4), 4]]
    with parity.record(tmp_path / "b") as trace:
        for step in (1, 2):
            hidden = np.tanh(x @ weights[0] + weights[1])
            output = hidden @ weights[2] + weights[3]
            dy = 2 * (output - y) / y.size
            dz = dy @ weights[2].T * (1 - hidden**2)
            gradients = [x.T @ dz, dz.sum(0), hidden.T @ dy, dy.sum(0)]
            weights = [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)]
            trace.add("output", output, step=step)
            trace.add("up/kernel", weights[0], check="state", step=step)
    assert compare_traces(tmp_path / "a", tmp_path / "b").status == "pass"


@pytest.mark.on_backends("tensorflow")
def test_the_rank_is_read_from_tf_config(backend, tmp_path):
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}  # only read, never contacted
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}})
    with mock.patch.dict(os.environ, TF_CONFIG=config), parity.record(tmp_path / "a") as trace:
        trace.add("x", 1.0)
    assert [each.name for each in tmp_path.iterdir()] == ["a.rank1"]
