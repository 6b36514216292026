"""Engines that nobody here wrote, each through its own script."""

from fnmatch import fnmatch

import pytest


@pytest.fixture(scope="module", autouse=True)
def _one_cache(tmp_path_factory):
    """DeepSpeed compiles an extension for a minute, and a run's own files are thrown away."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        yield


def engine(package, *values, slow=False):
    return pytest.param(*values, marks=[pytest.mark.needs(package), *[pytest.mark.slow] * slow])


@pytest.mark.parametrize(
    ("script", "flags", "fault", "check"),
    [
        engine("transformers", "trainer", "--accumulate 2", "--mean-of-means", "loss"),
        engine(
            "transformers",
            "trainer",
            "--attention flash_attention_2",
            "--mean-of-means",
            "loss",
            slow=True,
        ),
        engine(
            "accelerate", "accelerate", "--accumulate 2", "--fast-schedule", "update", slow=True
        ),
        engine(
            "deepspeed", "deepspeed", "--stage 1 --build", "--divide-again", "gradient", slow=True
        ),
        engine("deepspeed", "deepspeed", "--stage 2", "--divide-again", "gradient"),
        engine("deepspeed", "deepspeed", "--stage 3", "--divide-again", "gradient", slow=True),
        engine("megatron", "megatron", "--sequence-parallel --seed 1", "--unsummed", "gradient"),
    ],
)
@pytest.mark.parametrize(
    "planted", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["right", "wrong"]
)
def test_an_engine(judge, script, flags, fault, check, planted):
    path = f"{{here}}/engines/with_{script}.py"
    candidate = f"{{torchrun}} --nproc-per-node 2 {path} {flags} {fault * planted}"
    result = judge(f"{{python}} {path}", candidate, timeout=900)
    assert result.status == ("fail" if planted else "pass"), result
    assert result.checks["data"] == "pass"
    if planted:
        assert result.first_divergence.check == check, result
    else:
        assert result.checks["state"] == "pass"


@pytest.mark.needs("transformers")
@pytest.mark.parametrize(
    ("flags", "tensor"),
    [("", None), pytest.param("--only-model", "*:step", marks=pytest.mark.slow)],
)
def test_a_trainer_is_resumed_from_a_checkpoint_in_the_middle(judge, flags, tensor):
    command = "{python} {here}/engines/with_trainer.py"
    then = f"{command} --resume checkpoints/checkpoint-3"
    result = judge(command, f"{command} {flags}", then=then)
    assert result.notes[0].startswith("The second command takes up after step 3"), result
    if tensor:
        assert result.first_divergence.check == "checkpoint", result
        assert fnmatch(result.first_divergence.tensor, tensor)
    else:
        assert (result.status, result.checks["checkpoint"]) == ("pass", "pass"), result


@pytest.mark.slow
@pytest.mark.needs("transformers")
def test_a_trainer_drops_the_rows_that_its_evaluation_repeats(judge):
    path = "{here}/engines/with_trainer.py --evaluate"
    result = judge(f"{{python}} {path}", f"{{torchrun}} --nproc-per-node 2 {path}", timeout=900)
    assert result.status == "pass", result
    assert any("drops such repeats" in each for each in result.notes)
    assert any("after step 1" in row.name for row in result.tensors)
