"""Scripts with no optimizer."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch", "transformers")


@pytest.fixture
def served(judge):
    def served(form, **options):
        Path("form.txt").write_text(form)
        is_sharded = "columns!" in form or "rows!" in form
        launcher = "{torchrun} --nproc-per-node 2" if is_sharded else "{python}"
        return judge("{python} {here}/serving.py", f"{launcher} {{here}}/serving.py it", **options)

    return served


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("generate columns!", None),
        pytest.param("generate rows!", None, marks=pytest.mark.slow),
        pytest.param("generate no-cache!", None, marks=pytest.mark.slow),
        pytest.param("one-by-one!", None, marks=pytest.mark.slow),
        pytest.param("compiled!", None, marks=pytest.mark.slow),
        pytest.param("bfloat16!", "bfloat16", marks=pytest.mark.slow),
        ("int8!", "int8"),
        pytest.param("generate int8!", "int8", marks=pytest.mark.slow),
    ],
)
def test_another_form_of_the_same_model_passes(served, form, dtype):
    result = served(form, dtype=dtype)
    assert result.status == "pass", result
    assert {result.checks[each] for each in ("data", "forward", "outputs")} == {"pass"}
    assert "gradient" not in result.checks


@pytest.mark.parametrize(
    ("form", "dtype", "check", "tensor"),
    [
        ("generate columns! max!", None, "forward", "layers.0.mlp"),
        pytest.param("generate rows! same!", None, "data", "the rows", marks=pytest.mark.slow),
        pytest.param("no-mask!", None, "forward", "layers.0.self_attn", marks=pytest.mark.slow),
        ("training!", None, "forward", "dropout"),
        ("int8! flipped!", "int8", "forward", "layers.0.mlp"),
        ("bfloat16!", None, "start", ""),
    ],
)
def test_a_fault_is_found(served, form, dtype, check, tensor):
    result = served(form, dtype=dtype)
    assert (result.status, result.first_divergence.check) == ("fail", check), result
    assert tensor in result.first_divergence.tensor


def test_other_samples_are_neither_a_fault_nor_a_pass(served):
    result = served("generate sample reseeded!")
    assert (result.status, result.checks["forward"]) == ("inconclusive", "pass"), result
    assert "Decode greedily" in result.message


def test_of_many_passes_the_first_are_judged(served):
    result = served("many halves!")
    assert result.status == "pass", result
    assert result.compared["forward"] == (64, 64)
    assert "Only the first 64 passes of a run are judged." in result.notes


def test_a_crash_after_the_last_pass_is_a_crash(served):
    assert served("crash!").status == "crash"
