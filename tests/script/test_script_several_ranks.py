"""A reference of several ranks."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def several(judge):
    def several(form, ranks=(2, 4), **options):
        Path("form.txt").write_text(form)
        return judge(*(f"{{python}} {{here}}/several.py {each}" for each in ranks), **options)

    return several


@pytest.mark.parametrize(
    ("form", "ranks"),
    [
        pytest.param("ddp clip", (2, 4), marks=pytest.mark.slow),
        ("ddp bfloat16 per-rank", (2, 4)),
        ("fsdp tp4", (2, 4)),
        pytest.param("fsdp tp4 bfloat16", (4, 2), marks=pytest.mark.slow),
        pytest.param("all-reduce terms", (4, 2), marks=pytest.mark.slow),
        ("by-hand", (2, 4)),
        pytest.param("by-hand drawn bfloat16", (2, 4), marks=pytest.mark.slow),
        ("pipeline own-seed", (2, 4)),
        pytest.param("pipeline renumbered", (4, 2), marks=pytest.mark.slow),
    ],
)
def test_a_right_pair_passes(several, form, ranks):
    result = several(form, ranks)
    assert result.status == "pass", result
    assert tuple(each.ranks for each in result.sides.values()) == ranks
    for check in ("data", "forward", "loss", "gradient", "update", "state", "precision"):
        assert result.checks[check] == "pass", result
    assert ("hold it in an unknown layout" in " ".join(result.notes)) == ("by-hand" in form)


@pytest.mark.parametrize(
    ("form", "check"),
    [
        ("all-reduce unsummed4", "gradient"),
        pytest.param("by-hand unsummed4 bfloat16", "gradient", marks=pytest.mark.slow),
        pytest.param("all-reduce scaled4", "loss", marks=pytest.mark.slow),
        ("all-reduce twice4", "update"),
        ("pipeline halved4", "gradient"),
    ],
)
def test_a_fault_of_the_candidates_fails(several, form, check):
    result = several(form)
    assert (result.status, result.first_divergence.check) == ("fail", check), result


@pytest.mark.parametrize(
    ("form", "ranks", "said"),
    [
        ("all-reduce unsummed2", (2, 4), "different gradients for 0.weight at step 1"),
        ("by-hand unsummed", (2, 2), "different gradients for 0.weight at step 1"),
        ("all-reduce own-seed2", (2, 4), "different first values of 0.weight"),
        ("all-reduce own-seed", (2, 2), "different first values of 0.weight"),
        ("all-reduce own-seed unsummed", (2, 2), "different first values of 0.weight"),
        ("by-hand overlap4", (2, 4), "name the axis with --layout"),
    ],
)
def test_a_reference_that_can_not_be_put_together_is_an_error(several, form, ranks, said):
    result = several(form, ranks)
    assert (result.status, said in result.message) == ("error", True), result
    assert result.message.startswith("The reference can't be")


def test_a_layout_places_the_references_shards_too(several):
    layout = {r"up\.weight": ["model", None], r"up\.bias": ["model"], "down": [None, "model"]}
    result = several("by-hand overlap4", layout=layout)
    assert (result.status, result.first_divergence.check) == ("fail", "start"), result
