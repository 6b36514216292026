"""Passes without gradients, and `--metric`. The selftest has further faults."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from parity.cli.script import script
from parity.core.errors import UsageError

pytestmark = pytest.mark.needs("torch")
COMMAND, VAL = "{python} {here}/evaluating.py", {"val": r"val (\S+)"}


@pytest.fixture
def evaluated(judge):
    def evaluated(form, **options):
        Path("form.txt").write_text(form)
        return judge(COMMAND, f"{COMMAND} sharded", **options)

    return evaluated


def test_an_average_that_stays_gathered_is_stale_at_its_second_evaluation(evaluated):
    result = evaluated("stale!")
    assert result.message.startswith("forward fails at Sequential#2 (after step 2)"), result
    assert any("stale" in each for each in result.diagnosis)


def test_rows_that_the_sampler_repeats_are_listed(evaluated):
    result = evaluated("padded")
    assert result.message.endswith("of the reference's 7 rows, the ranks repeat row 0."), result


def test_a_right_evaluation_passes_with_its_metric(evaluated):
    result = evaluated("", metrics=VAL)
    assert (result.status, result.compared["metric"]) == ("pass", (2, 2)), result
    assert result.unexercised == ["These steps reach no epoch's end. --steps 4 would."]


def test_the_steps_that_are_named_reach_what_follows_the_epoch(evaluated):
    assert evaluated("at-the-end padded", steps=4).first_divergence.check == "data"


def test_an_evaluation_with_dropout_left_on_fails(evaluated):
    assert evaluated("one-rank no-eval!").first_divergence.tensor == "dropout in evaluation"


def test_a_decoders_equal_tokens_are_not_taken_for_equal_rows(evaluated):
    result = evaluated("decoder", steps=2)
    assert result.status == "pass", result
    assert any("another module's results" in each for each in result.unexercised)


def test_what_is_not_judged_is_said(evaluated):
    result = evaluated("one-rank own-rows!", steps=2)
    assert result.status == "pass", result
    assert any("the sides give them other rows" in each for each in result.unexercised)


def test_two_environments_are_told_apart_and_may_be_bit_for_bit_the_same(evaluated):
    result = evaluated("one-rank at-the-end")
    assert "bit for bit the same" in result.message, result
    assert any(each.endswith("versions: own_library 1.0 and 2.0.") for each in result.notes)
    assert result.unexercised[0].startswith("These steps reach no evaluation")


@pytest.mark.parametrize(
    ("form", "pattern", "status"),
    [("one-rank scaled!", VAL["val"], "fail"), ("one-rank", r"loss (\S+)", "inconclusive")],
)
def test_a_metric_that_differs_or_is_not_printed_does_not_pass(evaluated, form, pattern, status):
    result = evaluated(form, metrics={"val": pattern})
    assert (result.status, result.checks["metric"]) == (status, status), result


@pytest.mark.parametrize("metric", ["val", "=(a)", "val=a", "val=(a", "val=(a)(b)"])
def test_a_bad_metric_is_refused(tmp_path, metric):
    words = ["--reference", "a", "--candidate", "b", "--out", str(tmp_path), "--metric", metric]
    assert isinstance(error := CliRunner().invoke(script, words).exception, UsageError)
    assert "metric" in str(error)
