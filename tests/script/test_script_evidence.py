"""No script passes without evidence. In finetune.py a word with `!` is for the candidate only."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.needs("torch")
COMMAND = "{python} {here}/finetune.py"


@pytest.fixture
def tuned(judge):
    def tuned(form, **options):
        Path("form.txt").write_text(form)
        return judge(COMMAND, f"{COMMAND} candidate", **options)

    return tuned


@pytest.fixture
def recorded(judge, spelled):
    def recorded(form):
        Path("form.txt").write_text(form)
        record = [sys.executable, "-m", "parity", "script", "--record", "recording", "--"]
        subprocess.run([*record, *shlex.split(spelled(COMMAND)), "candidate"], check=True)
        return judge(COMMAND, Path("recording"))

    return recorded


def waivers(result):
    return {each.name for each in result.waivers}


@pytest.mark.parametrize(
    ("form", "waived"),
    [
        ("pretrained deferred! ddp!", set()),
        ("pretrained new-rows other-seed!", {"drawn at random"}),
        ("bfloat16-weights noisy", set()),
        ("other-seed! raw-memory", {"drawn at random"}),
        ("split! dropout recomputes side", {"partial sum"}),
        ("ddp! dropout own-masks!", set()),
        ("dropout functional-dropout!", {"unseen output"}),
        ("bfloat16 split!", {"partial sum"}),
        ("bfloat16-weights fsdp!", set()),
        ("ddp! token-sum! own-clip", {"loss divisor"}),
        ("momentum reduces-itself! own-slots!", {"reduced in the optimizer", "unseen slot"}),
        ("average split! other-seed!", {"drawn at random", "partial sum"}),
        ("no-buffer!", {"untrained variable"}),
        ("ddp! overflows", {"skipped step"}),
    ],
)
def test_right_code_passes_both_questions(tuned, form, waived):
    result = tuned(form)
    assert (result.status, result.checks.get("precision")) == ("pass", "pass"), result
    assert waivers(result) == waived
    assert all(result.checks[each.covered_by] == "pass" for each in result.waivers)
    assert max(result.sensitivity.values()) < 0.01
    judged, total = result.compared["forward"]
    assert (judged == total) == waived.isdisjoint({"partial sum", "unseen output"})


@pytest.mark.parametrize(
    ("form", "check", "tensor", "said"),
    [
        ("pretrained misses-one!", "start", "blocks.1.up.weight", "loads or computes it"),
        ("pretrained deferred! misses-one!", "start", "blocks.1.up.weight", "never initialised"),
        ("raw-memory forgets!", "start", "gain", ""),
        ("raw-memory forgets", "start", "gain", ""),
        ("pretrained new-rows misses-one!", "start", "head.weight", "loads or computes it"),
        (
            "average other-seed! not-copied!",
            "start",
            "second Model.blocks.0.up.weight",
            "a copy of",
        ),
        ("dropout by-channel!", "forward", "blocks.0.drop (dropout)", "feature_dropout"),
        ("dropout drops-residual!", "forward", "blocks.0.drop", ""),
        ("bfloat16 noisy slightly-more!", "gradient", "head.bias", "1.001"),
        ("bfloat16-weights noisy slightly-more!", "gradient", "head.bias", "1.001"),
        ("average warm-up faster!", "state", "second Model.blocks.0.norm.weight", "step 2"),
        ("other-scale!", "start", "blocks.0.up.weight", "another distribution"),
        ("narrow-buffer!", "start", "waves.rates", "its dtype is bfloat16"),
        ("bfloat16-weights!", "start", "blocks.0.norm.weight", "--dtype bfloat16"),
        ("dropout other-rate!", "forward", "blocks.0.drop (dropout)", "the rate 0.3"),
        ("dropout eval!", "forward", "blocks.0.drop (dropout)", "none, as in eval()"),
        ("dropout functional-dropout! other-rate!", "forward", "blocks.0 (dropout)", "rate 0.3"),
        ("dropout recomputes new-masks!", "forward", "dropout's masks", "a recomputation"),
        ("dropout split! own-masks!", "forward", "dropout's masks", "the same activation"),
        ("bfloat16 other-epsilon!", "forward", "blocks.0.norm", "a bug, not rounding"),
        ("side split! unreduced-side!", "forward", "output:1", ""),
        ("wrong-side!", "forward", "probe", ""),
        ("no-buffer! other-table!", "forward", "waves", ""),
        ("extra-row! uses-it!", "data", "the rows that enter the model", "not the reference's"),
        ("overflows slightly-more! later!", "gradient", "head.bias", "step 2"),
        ("offset!", "loss", "loss", ""),
        ("ddp! own-clip offset!", "loss", "loss", ""),
        ("token-sum! miscounts!", "loss", "loss", ""),
        ("token-sum! miscounts! own-clip", "gradient", "the norm before clipping", "0.969697"),
        ("own-clip slightly-more! later!", "gradient", "the norm before clipping", "1.001 times"),
        ("adapter warm-up negates!", "gradient", "a.weight", "step 3"),
        ("decays no-decay!", "update", "blocks.0.norm.weight", ""),
        ("momentum reduces-itself! own-slots! sum!", "update", "blocks.0.norm.weight", ""),
        ("momentum own-slots! other-momentum!", "update", "blocks.0.norm.weight", "step 2"),
        ("average faster!", "state", "second Model.blocks.0.norm.weight", ""),
        ("narrow-cast!", "precision", "blocks.0.drop (forward)", "the same maths"),
        ("bfloat16 fast-waves narrow-table!", "precision", "waves (forward)", "the same maths"),
        ("bfloat16!", "precision", "blocks.0.up (forward)", "say --dtype bfloat16"),
    ],
)
def test_a_fault_is_not_excused(tuned, form, check, tensor, said):
    result = tuned(form)
    assert result.status == "fail", result
    assert (result.first_divergence.check, result.first_divergence.tensor) == (check, tensor), (
        result
    )
    assert said in " ".join([result.message, *result.diagnosis]), result


def test_shards_that_are_drawn_after_the_split_need_seeds_of_their_own(tuned):
    result = tuned("split! drawn-after!")
    assert (result.status, result.first_divergence.check) == ("fail", "start"), result
    assert "has the same values as" in result.message
    assert tuned("split! drawn-after! own-seeds!").status == "pass"


@pytest.mark.parametrize("form", ["bfloat16!", "bfloat16-weights!", "fsdp! policy!"])
def test_a_stated_dtype_allows_its_rounding_and_no_more(tuned, form):
    result = tuned(form, dtype="bfloat16")
    assert (result.status, result.dtype) == ("pass", "mixed_bfloat16"), result
    assert "The candidate computes in bfloat16, and the reference in float32." in result.notes
    wrong = tuned(f"{form} other-epsilon!", dtype="bfloat16")
    assert (wrong.status, wrong.first_divergence.check) == ("fail", "forward"), wrong


@pytest.mark.parametrize(
    ("form", "steps", "check", "said"),
    [
        ("adapter warm-up", 2, "update", "Raise --steps"),
        ("momentum own-slots!", 1, "state", "raise --steps"),
        ("side other-side!", None, "forward", "the loss does not depend on it"),
    ],
)
def test_what_nothing_covers_is_inconclusive(tuned, form, steps, check, said):
    result = tuned(form, steps=steps)
    assert (result.status, result.checks[check]) == ("inconclusive", "inconclusive"), result
    assert said in result.message


def test_a_row_that_is_only_padding_is_waived(tuned):
    result = tuned("extra-row!")
    assert (result.status, "other encoding" in waivers(result)) == ("pass", True), result


def test_steps_are_added_until_every_weight_has_been_trained(tuned):
    result = tuned("adapter warm-up")
    assert (result.status, result.steps) == ("pass", 3), result


def test_the_verdict_says_what_was_tested(tuned, judge):
    assert "so nothing was sharded" in tuned("").message
    assert "a test of repeatability" in judge(COMMAND, COMMAND).message
    result = tuned("split!")
    assert "the candidate 2 ranks on 1 device, with 96% of the weights split" in result.message
    assert (result.sides["reference"].ranks, result.sides["candidate"].ranks) == (1, 2)


@pytest.mark.parametrize(
    ("form", "status", "check"),
    [
        ("raw-memory forgets!", "fail", "start"),
        ("own-clip slightly-more!", "inconclusive", "gradient"),
        ("bfloat16 fast-waves narrow-table!", "fail", "forward"),
        ("tiny-rate decays no-decay!", "inconclusive", "update"),
    ],
)
def test_a_recording_hides_no_fault(recorded, form, status, check):
    result = recorded(form)
    assert (result.status, result.checks[check]) == (status, status), result


def test_a_recording_is_judged_as_it_is_written(recorded):
    result = recorded("ddp! dropout tiny-rate")
    assert (result.status, waivers(result)) == ("pass", {"update rounded away"}), result
    assert "precision" not in result.checks
    assert any("A recording can't be run again" in each for each in result.notes)
