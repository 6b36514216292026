"""Keras scripts on each backend."""

import pytest

pytestmark = pytest.mark.needs("jax", "tensorflow", "torch")
SCRIPT = "{python} {here}/keras_training.py"


@pytest.mark.parametrize(
    ("reference", "candidate", "ranks"),
    [
        ("jax clip", "jax clip model-parallel", 2),
        ("tensorflow", "tensorflow mirrored", 2),
        pytest.param("torch", "torch accumulate by-batch", 1, marks=pytest.mark.slow),
        ("torch", "jax by-batch", 1),
    ],
)
def test_a_right_script_passes(judge, reference, candidate, ranks):
    result = judge(f"{SCRIPT} {reference}", f"{SCRIPT} {candidate}")
    assert (result.status, result.world_size) == ("pass", ranks), result
    assert bool(result.split_fraction) == ("model-parallel" in candidate)
    assert set(result.checks.values()) == {"pass"}


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        pytest.param("torch", "torch fast", marks=pytest.mark.slow),
        pytest.param("jax clip", "jax clip model-parallel fast", marks=pytest.mark.slow),
        ("tensorflow clip", "tensorflow clip mirrored"),  # Keras clips each replica's own share
    ],
)
def test_a_wrong_update_fails(judge, reference, candidate):
    result = judge(f"{SCRIPT} {reference}", f"{SCRIPT} {candidate}")
    assert (result.status, result.first_divergence.check) == ("fail", "update"), result


@pytest.mark.parametrize(
    ("reference", "candidate", "check", "said"),
    [
        ("jax clip", "jax clip model-parallel misspelt", "placement", "'.*upp/kernel'"),
        ("torch", "torch other-rate", "forward", "the rate 0.4"),
    ],
)
def test_what_changes_no_number_fails_too(judge, reference, candidate, check, said):
    result = judge(f"{SCRIPT} {reference}", f"{SCRIPT} {candidate}")
    assert (result.status, result.first_divergence.check) == ("fail", check), result
    assert said in result.message
