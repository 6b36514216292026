"""Engines that nobody here wrote, each through its own script. `tox -e scripts` runs these."""

import pytest


@pytest.mark.parametrize(
    ("script", "flags", "fault", "check"),
    [
        ("trainer", "--accumulate 2", "--mean-of-means", "loss"),
        ("accelerate", "--accumulate 2", "--fast-schedule", "update"),
        ("deepspeed", "--stage 1", "--divide-again", "gradient"),
        ("deepspeed", "--stage 2", "--divide-again", "gradient"),
        ("deepspeed", "--stage 3", "--divide-again", "gradient"),
        ("megatron", "--sequence-parallel --seed 1", "--unsummed", "gradient"),
    ],
)
@pytest.mark.parametrize("planted", [False, True], ids=["right", "wrong"])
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
