"""The reference is fed the candidate's data, and `data` judges the candidate by itself."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def own_data(judge):
    def run(form, **options):
        Path("form.txt").write_text(form)
        script = "{python} {here}/own_data.py"
        return judge(script, f"{script} sharded", **options)

    return run


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ("ragged peek scores", "batches, from the sampler's indices on."),
        ("per-device workers augment", "its batch 2 times as large"),
        ("ragged masking accumulate one-epoch epoch-unset mean-of-means", "the sampler's indices"),
        ("per-device noise noise-inside layer-drop", "indices on, and its random numbers"),
        ("noise one-seed", "All ranks draw the same numbers for their rows"),
        pytest.param("unseeded", "from the data set's samples on", marks=pytest.mark.slow),
        ("random-split", "Each rank has drawn its own subset of the data"),
        pytest.param("own-generator", "from the data set's samples on", marks=pytest.mark.slow),
        ("dealt-beforehand per-device", "from the data set's samples on"),
        ("stream ragged", "from the data set's samples on"),
        ("own-masking ragged", "from the loader's batches on"),
        ("by-hand torch-draws accumulate", "the candidate's random numbers."),
        ("by-hand numpy-draws per-device", "the candidate's random numbers."),
        ("by-hand python-draws", "the candidate's random numbers."),
        ("by-hand loss-inside", "from the model's call on"),
    ],
)
def test_right_code_passes_whatever_rows_it_draws(own_data, form, said):
    result = own_data(form)
    assert result.status == "pass", result.message
    assert result.checks["data"] == "pass"
    assert said in " ".join(result.notes)


@pytest.mark.parametrize(
    ("form", "check"),
    [
        ("augment labels-unshifted!", "loss"),
        ("unseeded labels-unshifted!", "data"),
        ("ragged masking padding-counts!", "loss"),
        ("ragged per-device mean-of-means", "loss"),
        ("by-hand torch-draws noise loss-off!", "loss"),
        ("by-hand loss-inside loss-off!", "loss"),
    ],
)
def test_feeding_hides_no_fault(own_data, form, check):
    result = own_data(form)
    assert result.status == "fail", result.message
    assert result.first_divergence.check == check


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ("no-sampler one-seed per-device", "ranks 0, 1 get the same rows"),
        ("by-hand torch-draws one-seed", "ranks 0, 1 get the same rows"),
        ("no-sampler per-device", "come more than once, on ranks 0, 1"),
        ("own-shuffle", "reach no rank"),
        pytest.param("own-subset", "reach no rank", marks=pytest.mark.slow),
        pytest.param("own-shuffle own-generator", "reach no rank", marks=pytest.mark.slow),
        ("divided-twice!", "reach no rank"),
        ("stream overlap", "ranks 0, 1 have 7 rows in common"),
        ("dealt-beforehand half-lost!", "have 31 rows in all, the reference's 61"),
        ("half-lost", "30 of the data set's 61 rows reach no rank"),
        ("epoch-unset", "Call the sampler's set_epoch"),
        ("split!", "each hold a part of head.up.weight, and are given different rows"),
        ("by-hand overlap loss-inside", "reach no rank"),
    ],
)
def test_the_candidate_must_deal_out_its_rows(own_data, form, said):
    result = own_data(form)
    assert result.status == "fail", result.message
    assert result.first_divergence.check == "data"
    assert said in result.message


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ("by-hand", "the labels"),
        ("one-for-all", "they are for a whole batch"),
        ("per-device fixed-count", "its loss grows with the number of rows"),
        ("per-device rate-grows", "the learning rate grows with the ranks"),
    ],
)
def test_what_cannot_be_fed_is_inconclusive(own_data, form, said):
    result = own_data(form)
    assert result.status == "inconclusive", result.message
    assert "the reference could not be fed" in result.message
    assert said in result.message


def test_same_data_forbids_feeding(own_data):
    result = own_data("", same_data=True)
    assert (result.status, result.first_divergence.check) == ("fail", "data")


def test_an_epoch_s_end_is_fed_too(own_data):
    result = own_data("per-device", steps=9)
    assert result.status == "pass", result.message
    assert result.sides["reference"].fed_from == "indices"
    assert "Each epoch repeats 1 row" in " ".join(result.notes)


@pytest.mark.parametrize(
    ("form", "said", "unsaid"),
    [
        (
            "ragged per-device mean-of-means",
            "a mean of means: the ranks have",
            "The outputs agree",
        ),
        ("ragged per-device loss-off!", "The outputs agree", "mean of means"),
    ],
)
def test_a_mean_of_means_is_named_only_where_it_explains_the_gap(own_data, form, said, unsaid):
    text = " ".join(own_data(form).diagnosis)
    lines = Path(__file__).with_name("own_data.py").read_text().splitlines()
    (backward,) = (number for number, each in enumerate(lines, 1) if ").backward()" in each)
    assert said in text
    assert unsaid not in text
    assert f"begins at own_data.py:{backward}." in text
    assert "`update` passes since" in text


def test_a_factor_is_told_as_every_count_that_fits(own_data):
    text = " ".join(own_data("accumulate undivided!").diagnosis)
    assert "2: N, the world size" in text
    assert "and also the number of micro-batches" in text
