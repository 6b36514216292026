"""`parity selftest`, run once as a user runs it."""

import json
import shlex
import subprocess
import sys

import pytest

from parity.core.axes import installed_backends
from parity.core.errors import UsageError
from parity.core.records import CHECKS, Divergence
from parity.selftest import trials
from parity.selftest.faults import CORRECT, FAULTS, KERAS_FAULTS
from parity.session.selection.expand import matching
from parity.session.selection.settings import Settings

# All of the faults on torch ranks, and two of the Keras model's on each backend.
CHOSEN = "torch-module or bias_twice or replicas_apart"


# A fault and a correct variant of three families: with hooks, with a step of its own, and a loader.
SCRIPTS = (
    "script and torch and (sum_missing or reduction_put_off or mean_of_means or synced_by_hand"
    " or own_shuffle or loader_script-torch)"
)


def selftest(out, *flags):
    command = [sys.executable, "-m", "parity", "selftest", *flags, "--out", str(out)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (out / "index.html").is_file(), done.stderr
    done.results = json.loads((out / "results.json").read_text())["results"]
    return done


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return selftest(tmp_path_factory.mktemp("selftest"), "-k", CHOSEN)


def test_every_fault_is_caught_and_located(run):
    assert run.returncode == 0, run.stdout
    faults = [each for each in run.results if each["selftest"]["is_fault"]]
    assert f"Cases in all, parity: {len(faults)} of {len(faults)} faults" in run.stdout
    backends = installed_backends()
    assert len(faults) == 60 * ("torch" in backends) + 2 * len(backends)
    assert {each["status"] for each in faults} == {"fail"}
    assert [each["id"] for each in faults if not each["selftest"]["located"]] == []
    assert all(each["status"] == "pass" for each in run.results if each not in faults)


@pytest.mark.needs("torch")
def test_results_name_each_tensor_once_and_each_weights_ranks_and_give_no_false_advice(run):
    for result in (each for each in run.results if each["engine"] == "torch-module"):
        tensors = [(row["step"], row["check"], row["name"]) for row in result["tensors"]]
        assert len(set(tensors)) == len(tensors), result["id"]
        if result["status"] == "fail":
            assert "never stepped" not in " ".join(result["unexercised"]), result["id"]
        if result["case"] in ("pipeline", "experts"):
            of_weights = (row for row in result["tensors"] if row["check"] != "forward")
            assert all(row["heat_map"]["shards"] for row in of_weights if row["heat_map"])
        if result["status"] == "pass" and result["case"] == "megatron":
            assert {(1, "loss", "loss"), (1, "loss", "reported loss")} <= set(tensors)


@pytest.mark.needs("torch")
def test_the_table_sets_fixed_tolerances_beside_the_verdict(run):
    assert "parity: 31 of 31 faults caught, 31 located; 6 of 6 correct variants pass." in run.stdout
    rows = {each["selftest"]["planted"]: each for each in run.results if each["case"] == "megatron"}
    # They compare outputs and weights, so they see a missing sum, and can't see a bad checkpoint.
    missing_sum, bad_checkpoint = (rows[FAULTS[i].text]["selftest"] for i in (0, 26))
    assert missing_sum["allclose_passes"] is missing_sum["assert_close_passes"] is False
    assert bad_checkpoint["assert_close_passes"] is True
    line = next(each for each in run.stdout.splitlines() if FAULTS[0].text in each)
    assert line.split()[-7:-3] == ["caught", "forward", "blocks.1.mlp.down", "yes"]
    assert "megatron[fault=sum_missing]" in shlex.split(rows[FAULTS[0].text]["reproduce"])


@pytest.mark.needs("torch")
def test_scripts_are_judged_and_counted_apart_from_cases(tmp_path):
    done = selftest(tmp_path, "-k", SCRIPTS)
    assert done.returncode == 0, done.stdout
    assert "Cases in all" not in done.stdout
    assert "Scripts in all, parity: 3 of 3 faults caught, 3 located; 3 of 3 correct" in done.stdout
    jobs = [job for _, job in trials.plan(Settings(), None)]
    for result in done.results:
        *start, keyword = shlex.split(result["reproduce"].removesuffix("--dtype float32 --seed 0"))
        assert start == ["parity", "selftest", "-k"]
        assert [job.id for job in matching(jobs, keyword)] == [result["id"]]


@pytest.mark.needs("torch")
def test_scripts_have_all_torch_faults_but_those_that_they_cannot_show():
    scripts, cases = (
        trials.plan(Settings(), keyword) for keyword in ("script and torch", "not script")
    )
    assert {job.engine_name for _, job in scripts} == {"script"}
    assert "script" not in {job.engine_name for _, job in cases}
    assert (len(scripts), sum(bool(planted.check) for planted, _ in scripts)) == (96, 69)
    texts = {planted.text for planted, _ in scripts}
    left_out = [p.check for p, job in cases if job.engine == "torch-module" and p.text not in texts]
    assert sorted(left_out) == 7 * ["checkpoint"] + ["forward", "placement", "placement", "update"]


def test_each_check_of_a_model_has_a_keras_fault():
    assert [each.check for each in KERAS_FAULTS] == [
        each for each in CHECKS if each not in ("start", "data", "outputs", "metric", "precision")
    ]


def test_k_chooses_among_the_faults():
    planned = trials.plan(Settings(dtype=("mixed_bfloat16",)), "keras_mlp and bias_twice")
    assert {(planted.name, job.dtype) for planted, job in planned} == {
        ("bias_twice", "mixed_bfloat16")
    }
    with pytest.raises(UsageError, match="matches no job"):
        trials.plan(Settings(), "no_such_fault")


def test_only_a_failed_check_catches_a_fault():
    job = trials.plan(Settings(), None)[0][1]
    for status in ("pass", "inconclusive", "error", "crash", "timeout", "skip"):
        assert not trials.Trial(FAULTS[0], job.result(status)).as_it_should_be
    assert not trials.Trial(CORRECT[0], job.result("inconclusive")).as_it_should_be
    elsewhere = Divergence(check="forward", tensor="blocks.0.mlp.down", step=1)
    trial = trials.Trial(FAULTS[0], job.result("fail", first_divergence=elsewhere))
    assert trial.as_it_should_be
    assert not trial.located


@pytest.mark.needs("jax", "optax")
@pytest.mark.parametrize(
    ("keyword", "faults", "correct"),
    [
        ("shard_map_script", 1, 1),
        pytest.param("pmap_script", 4, 1, marks=pytest.mark.slow),
    ],
)
def test_jax_scripts_have_faults_and_correct_twins(tmp_path, keyword, faults, correct):
    done = selftest(tmp_path, "-k", keyword)
    assert done.returncode == 0, done.stdout
    assert f"{faults} of {faults} faults caught, {faults} located; {correct} of" in done.stdout


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("kinds", "faults", "correct"),
    [
        ("packed_script decoded_script rollout_script", 5, 4),
        pytest.param(
            "padding_evaluated last_row_dropped weights_lost place_lost",
            4,
            0,
            marks=pytest.mark.slow,
        ),
        pytest.param("evaluated_script resumed_script ported_script", 9, 3, marks=pytest.mark.slow),
    ],
)
def test_other_runs_have_faults_and_correct_twins(tmp_path, kinds, faults, correct):
    done = selftest(tmp_path, "-k", kinds.replace(" ", " or "))
    assert done.returncode == 0, done.stdout
    assert f"{faults} of {faults} faults caught, {faults} located; {correct} of" in done.stdout
    if "packed" in kinds:
        said = done.results[0]["diagnosis"]
        assert any("number 1 of document 2: [1, 0] in the reference" in each for each in said)
