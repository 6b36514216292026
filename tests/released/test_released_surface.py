"""A program written for release 0.1.0 still runs: its names, arguments, flags, ids and statuses."""

import inspect
import json
import re
import runpy
import subprocess
import sys

import pytest

import parity
from parity.report import read_results

# As in a `def`, with `=` after each argument that may be left out.
HARNESS = {
    "Derivatives": "f tensors jvp= vjp= wrt=",
    "Engine": "name candidate backends= ranks= reproduces_draws= dense_gradients= checkpoints= "
    "cannot_compile= mode= splits_batch= other_backend= explain=",
    "KerasModel": "model x= y= loss= optimizer= layout= sample_weight= batch_size=",
    "Pair": "tensors reference candidate",
    "TorchModule": "module parallelize inputs loss= optimizer= hooks= target= step= split= "
    "reproduces_draws= resume_world_size=",
    "assert_parity": "subject",
    "case": "* op= examples= backend= engine= world_size= ignore= split= thorough= needs=",
    "check": "subject * backend= engine= world_size= dtype= optimizer= mode= steps= seed= atol= "
    "rtol= reference_backend= timeout=",
    "record": "path * rank= world_size=",
}
ENGINE = {
    "Placement": "name shape dtype state axis reason path=",
    "Plan": "world_size placements",
    "Split": "axes reason input_axis= output_axis= even= last_resort=",
    "TensorParallelKeras": "model world_size= device_ids= distributed_backend= layout=",
    "plan_model": "model world_size layout= * even=",
}
AXES = "--backend --engine --world-size --dtype --optimizer --mode --steps --seed"
COMMANDS = {
    "run": f"{AXES} --profile -k --case -n --timeout --out --strict --data --layout "
    "--known-failures --reference-backend --atol --rtol --unsafe",
    "plan": "--backend --world-size --layout -k --timeout --unsafe",
    "search": f"{AXES} --seconds --budget --examples -k --timeout --out",
    "compare": "--atol --rtol --out --strict",
    "report": "--baseline --out",
    "selftest": "--backend --dtype --seed -k --timeout --out",
}


def assert_takes(function, released):
    """Every call that the released arguments allowed still binds, and to the same names."""
    signature = inspect.signature(function)
    words = released.replace("*", "").split()
    names = [word.rstrip("=") for word in words]
    positional = released.partition("*")[0].replace("=", "").split()
    assert signature.bind(*positional).arguments == {name: name for name in positional}
    assert set(signature.bind(**dict.fromkeys(names)).arguments) == set(names)
    signature.bind(**{word: None for word in words if not word.endswith("=")})


def test_every_name_is_still_exported():
    names = {*HARNESS, "Result", "UsageError"}
    assert names <= set(parity.__all__)
    assert all(callable(getattr(parity, name)) for name in names)
    assert issubclass(parity.UsageError, ValueError)


@pytest.mark.parametrize("name", HARNESS)
def test_arguments_keep_their_names_and_order(name):
    assert_takes(getattr(parity, name), HARNESS[name])


def test_the_recorders_and_the_readers_arguments(tmp_path):
    assert_takes(read_results, "path")
    with parity.record(tmp_path / "trace.safetensors") as trace:
        assert_takes(trace.add, "name tensor check= step= * axis=")
        assert_takes(trace.runs, "draws= * dtype=")
        assert_takes(trace.nudge, "value")
        trace.add("loss", 1.0)


def test_an_engine_of_ones_own_takes_every_documented_keyword():
    assert_takes(parity.Engine.wrapping, "name wrap * shards=")
    facts = dict.fromkeys(["reproduces_draws", "splits_batch", "dense_gradients"], True)
    facts |= {"checkpoints": True, "ranks": False, "backends": ("jax", "torch")}
    engine = parity.Engine.wrapping("mine", lambda model, world_size: model, shards=False, **facts)
    assert isinstance(engine, parity.Engine)
    assert {name: getattr(engine, name) for name in ["name", *facts]} == {"name": "mine", **facts}


def test_a_result_is_made_from_its_fields(folder):
    stored = json.loads((folder / "results.json").read_text())["results"][0]
    required = list(stored)[: list(stored).index("status") + 1]
    result = parity.Result(**{name: stored[name] for name in required})
    assert [name for name in stored if not hasattr(result, name)] == []
    assert (result.id, result.status) == (stored["id"], "pass")


@pytest.mark.needs("jax")
def test_check_and_assert_parity(folder):
    row_sums = runpy.run_path(str(folder / "cases.py"))["row_sums"]
    result = parity.assert_parity(row_sums(), backend="jax", world_size=4, seed=1)
    assert isinstance(result, parity.Result)
    assert (result.status, result.world_size, result.seed) == ("pass", 4, 1)

    result = parity.check(row_sums(13), backend="jax")
    assert result.id == "Pair-jax-pair-2-float32-none-auto"
    assert (result.status, result.checks) == ("fail", {"outputs": "fail"})
    assert result.first_divergence.tensor == "sums"
    with pytest.raises(AssertionError, match="sums"):
        parity.assert_parity(row_sums(13), backend="jax")
    with pytest.raises(parity.UsageError):
        parity.check(row_sums(), backend="theano")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(shell, command):
    listed = re.findall(r"^  (-[\w-]+)(?:, (-[\w-]+))?", shell(f"parity {command} --help"), re.M)
    assert set(COMMANDS[command].split()) <= {flag for flags in listed for flag in flags}


@pytest.mark.parametrize("line", ["run cases.py --no-such-flag", "report missing.json"])
def test_bad_usage_and_bad_input_give_status_2(shell, line):
    assert line.split()[-1] in shell(f"parity {line}", status=2)


@pytest.mark.needs("jax")
def test_pytest_keeps_its_options_its_mark_and_its_ids(folder):
    values = (
        "backend=jax engine=tensor-parallel world-size=2,4 dtype=float32 optimizer=sgd mode=auto "
        "steps=1 seed=3 profile=quick timeout=200 out=judged known-failures=known-failures.toml"
    )
    options = [f"--parity-{each}" for each in [*values.split(), "strict"]]
    command = [sys.executable, "-m", "pytest", "cases.py", "-m", "parity", "-k", "row_sums"]
    run = subprocess.run(command + options, cwd=folder, capture_output=True, text=True, timeout=600)
    assert re.search(r"1 failed, 2 passed, .*1 xfailed", run.stdout), run.stdout + run.stderr
    assert run.returncode == 1
    assert {job.id: (job.status, job.seed) for job in read_results(folder / "judged").results} == {
        "cases.py::row_sums-jax-pair-2-float32-none-auto": ("pass", 3),
        "cases.py::row_sums-jax-pair-4-float32-none-auto": ("pass", 3),
        "cases.py::row_sums[width=13]-jax-pair-2-float32-none-auto": ("known-failure", 3),
        "cases.py::row_sums[width=13]-jax-pair-4-float32-none-auto": ("fail", 3),
    }


@pytest.mark.on_backends("jax")
def test_the_engine_keeps_its_names_arguments_and_attributes():
    import keras

    import tensor_parallel_keras as engine

    assert {*ENGINE, "register_rule"} <= set(engine.__all__)
    for name, released in ENGINE.items():
        found = getattr(engine, name)
        if name == "TensorParallelKeras":  # Keras' own __new__ takes anything
            found, released = found.__init__, f"self {released}"
        assert_takes(found, released)

    class MyLinear(keras.Layer):
        def build(self, shape):
            self.w = self.add_weight((shape[-1], 4), "ones", name="w")

        def call(self, x):
            return x @ self.w

    @engine.register_rule(MyLinear)
    def my_linear(layer):
        return [engine.Split({"w": 1}, "by column", output_axis=-1)]

    model = keras.Sequential([keras.Input((6,)), MyLinear(name="mine")])
    tp = engine.TensorParallelKeras(model, world_size=2)
    plan = tp.plan
    assert plan == engine.plan_model(model, 2)
    assert [(p.name, p.state, p.axis) for p in plan.placements] == [("mine/w", "split", 1)]
    assert (plan.split_fraction, plan.total_bytes, plan.bytes_per_rank) == (1, 96, 48)
    assert_takes(plan.to_layout_map, "mesh axis_name=")
    assert [shard.shape for shard in tp.local_shards()["mine/w"]] == [(6, 2), (6, 2)]
    assert (tp.world_size, list(tp.runtime.ranks)) == (2, [0, 1])
    assert tp.original_model is model
    assert tp.get_layer("mine") is tp.sharded_model.get_layer("mine")
