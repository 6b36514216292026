"""Scripts that train with optax, on one CPU device and on two."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("jax", "optax", "flax", "equinox")
SCRIPT = "{python} {here}/jax_training.py"
EVERY_CHECK = {"start", "data", "placement", "loss", "gradient", "update", "state", "replicas"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def trained(judge):
    def trained(form, **options):
        Path("form.txt").write_text(form)
        return judge(SCRIPT, SCRIPT, **{"world_size": 2} | options)

    return trained


def passed_checks(result):
    assert result.status == "pass", result
    waived = {each.name for each in result.waivers}
    assert not waived & {"unseen data", "other encoding", "unseen loss", "unseen slot"}, result
    return {check for check, status in result.checks.items() if status == "pass"}


@pytest.mark.parametrize(
    "form",
    [
        "linen pmap norm dropout",
        "equinox shard_map micro-batches",
        slow("pytree jit"),
        slow("pytree pmap clip-by-hand"),
        slow("pytree shard_map"),
        slow("linen jit layers"),
        slow("linen jit bf16"),
        slow("linen shard_map layers micro-batches"),
        slow("nnx jit whole explicit"),
        slow("nnx pmap"),
        slow("nnx shard_map"),
        slow("equinox jit"),
        slow("equinox pmap"),
    ],
)
def test_a_right_script_passes_every_check(trained, form):
    result, is_flax = trained(form), form.startswith(("linen", "nnx"))
    assert passed_checks(result) == EVERY_CHECK | {"precision"} | (
        {"forward"} if is_flax else set()
    )
    assert (result.world_size, result.split_fraction) == (
        2,
        float(" jit" in form and "whole" not in form),
    )
    assert not result.unexercised


@pytest.mark.parametrize(
    ("form", "check", "tensor"),
    [
        slow("nnx shard_map gelu", "forward", "down"),
        ("linen jit narrow", "precision", "up (forward)"),
        ("nnx jit in-place fast", "update", "layers.0.bias"),
        slow("linen pmap norm local-norm", "forward", "BatchNorm_0"),
        slow("linen pmap norm momentum", "state", "batch_stats.BatchNorm_0.mean"),
        slow("linen pmap dropout other-rate", "forward", "Dropout_0"),
        slow("pytree pmap no-seed smaller-loss", "loss", "loss"),
        slow("equinox pmap sum", "gradient", "layers.1.bias"),
        slow("pytree pmap sum clip-by-hand", "gradient", "the norm before clipping"),
    ],
)
def test_a_fault_fails_where_it_is(trained, form, check, tensor):
    result = trained(form)
    assert result.status == "fail", result
    assert (result.first_divergence.check, result.first_divergence.tensor) == (check, tensor)
    assert result.first_divergence.step == 1


@pytest.mark.parametrize(
    ("form", "buffer"),
    [
        ("nnx jit in-place own-seed", "layers.0.mean"),
        slow("equinox jit whole norm", "state.0.1.0"),
    ],
)
def test_statistics_are_state(trained, form, buffer):
    result = trained(form)
    assert passed_checks(result) >= EVERY_CHECK | {"precision"}
    assert ("state", buffer) in {(row.check, row.name) for row in result.tensors}
    assert not result.unexercised


@pytest.mark.slow
def test_a_step_that_is_not_compiled_is_judged_as_it_is_written(trained):
    result = trained("nnx eager")
    assert passed_checks(result) == EVERY_CHECK | {"forward"}
    assert "its step is not one compiled function" in " ".join(result.notes)
    assert trained("nnx eager gelu").first_divergence.check == "forward"


@pytest.mark.slow
def test_a_warm_up_from_zero_is_waited_out(trained):
    result = trained("pytree jit warm-up")
    assert (result.status, result.steps) == ("pass", 4), result


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ("pytree jit scan", "more than once"),
        ("pytree jit by-hand", "by hand"),
        ("pytree jit ahead-of-time", "ahead of time"),
        ("pytree jit thrown-away", "throws away the weights that step 1 gives"),
        slow("pytree jit multi-steps", "MultiSteps"),
        slow("pytree pmap rows-for-each", "8 rows in the candidate and 4"),
        slow("pytree pmap noise", "draws random numbers"),
    ],
)
def test_what_cannot_be_judged_is_an_error_that_says_why(trained, form, said):
    result = trained(form)
    assert result.status == "error" and said in result.message, result


def test_one_command_sets_the_devices_whatever_the_script_asks_for(tmp_path):
    (tmp_path / "train.py").write_text(
        "import jax\n"
        "from jax import value_and_grad\n"
        "jax.config.update('jax_num_cpu_devices', 8)\n"
        "mesh = jax.sharding.Mesh(jax.devices(), 'data')\n"
        "import numpy as np, optax\n"
        "w, sgd = np.ones(3, 'f'), optax.sgd(0.1)\n"
        "x = jax.device_put(np.eye(8, 3) + 1, jax.NamedSharding(mesh, jax.P('data')))\n"
        "@jax.jit\n"
        "def step(w, x):\n"
        "    _, g = value_and_grad(lambda w: jax.numpy.sin(x @ w / 50).mean())(w)\n"
        "    return optax.apply_updates(w, sgd.update(g, sgd.init(w))[0])\n"
        "step(step(w, x), x)\n"
    )
    words = ["--world-size", "4", "--out", "out", "--", sys.executable, "train.py"]
    command = [sys.executable, "-m", "parity", "script", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (result,) = json.loads((tmp_path / "out" / "results.json").read_text())["results"]
    assert [each["devices"] for each in result["sides"].values()] == [1, 4]
    assert "--world-size 4" in result["reproduce"]


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_a_script_may_load_with_torch_and_be_recorded(tmp_path):
    (tmp_path / "train.py").write_text(
        "import jax, numpy as np, optax, torch\n"
        "w, adam = np.ones(3, 'f'), optax.adam(0.1)\n"
        "def step(w, slots, x):\n"
        "    g = jax.lax.pmean(jax.grad(lambda w: jax.numpy.sin(x @ w).mean())(w), 'i')\n"
        "    updates, slots = adam.update(g, slots)\n"
        "    return optax.apply_updates(w, updates), slots\n"
        "step, slots = jax.pmap(step, 'i', in_axes=(None, None, 0), out_axes=None), adam.init(w)\n"
        "for x in torch.utils.data.DataLoader(torch.randn(32, 3), 8, shuffle=True):\n"
        "    w, slots = step(w, slots, x.numpy().reshape(jax.device_count(), -1, 3))\n"
    )
    train = [sys.executable, "train.py"]
    for words in (
        ["--", *train],
        ["--record", "run", "--world-size", "2", "--", *train],
        ["--reference", shlex.join(train), "--candidate", "run"],
    ):
        command = [sys.executable, "-m", "parity", "script", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "--record" in words or "the candidate 2 ranks" in done.stdout
