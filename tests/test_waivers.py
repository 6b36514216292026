"""A waiver lets a tensor through only while the check that covers it passes."""

import re
from pathlib import Path

import numpy as np
import pytest

from parity.core.keys import LOSS, Key
from parity.core.mesh import Mesh
from parity.core.pieces import Piece
from parity.judge import waivers
from parity.judge.floors import distance
from parity.judge.step import Expected, Step, judge_step
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict

EPS = 2.0**-23
WEIGHT = Key.of_variable("down.weight", "down", "weight")
LAYER, OUTPUT = Key.of_layer("down"), Key.of_output()
VALUE, NOISE = np.random.default_rng(0).standard_normal((2, 6, 8)).astype("float32")
TRACE = {LAYER: VALUE, OUTPUT: VALUE, LOSS: VALUE[0, 0, ...], WEIGHT.gradient: VALUE, WEIGHT: VALUE}


def judged(changes=None, eps=EPS, **step):
    verdict = Verdict(Tolerance(eps), Mesh((2,)))
    floors = {key: distance(value) * eps for key, value in TRACE.items()}
    found = {k: v for k, v in (TRACE | (changes or {})).items() if k not in step.get("unseen", ())}
    judge_step(verdict, 1, Expected(TRACE, floors), Step(found, **step))
    return verdict


def on_ranks(*arrays):
    return [Piece(rank, array) for rank, array in enumerate(arrays)]


@pytest.mark.parametrize("waiver", [w for w in waivers.ALL if w.covered_by], ids=lambda w: w.name)
@pytest.mark.parametrize(("cover", "status"), [("", "pass"), ("blind", "inconclusive")])
def test_a_waiver_needs_its_cover(waiver, cover, status):
    verdict = judged()
    verdict.fact(Key.named(waiver.covered_by, "cover"), 1, cover, if_so="inconclusive")
    verdict.fact(Key.named("data", "seen"), 1)
    verdict.waive(waiver, 1, Key.named("data", "unseen"))
    fields = verdict.fields()
    assert (fields["checks"]["data"], fields["compared"]["data"]) == (status, (1, 2))
    (record,) = fields["waivers"]
    assert (record.name, record.tensors) == (waiver.name, ["unseen"])


def test_two_waivers_do_not_cover_each_other():
    verdict = judged()
    verdict.waive(waivers.REDUCED_LATER, 1, WEIGHT.gradient)
    verdict.waive(waivers.ROUNDED_AWAY, 1, WEIGHT)
    assert verdict.fields()["status"] == "inconclusive"


@pytest.mark.parametrize(("asked", "status"), [(True, "inconclusive"), (False, "pass")])
def test_an_empty_check_counts_unless_it_was_not_asked_for(asked, status):
    verdict = judged()
    verdict.expect("checkpoint", asked=asked)
    assert verdict.fields()["status"] == status


@pytest.mark.parametrize("bias", [0, NOISE[0]])
def test_partial_sums_are_added_up(bias):
    fields = judged({LAYER: on_ranks(VALUE - NOISE + bias, NOISE)}).fields()
    assert (fields["status"], [each.name for each in fields["waivers"]]) == (
        "pass",
        ["partial sum"],
    )
    assert fields["compared"]["forward"] == (1, 2)


def test_what_adds_up_to_something_else_is_no_partial_sum():
    fields = judged({LAYER: on_ranks(VALUE, NOISE)}).fields()
    assert (fields["status"], fields["waivers"]) == ("inconclusive", [])


def test_a_sum_that_is_never_completed_fails_where_it_begins():
    parts = on_ranks(VALUE - NOISE, NOISE)
    assert judged({LAYER: parts, OUTPUT: parts}).fields()["first_divergence"].tensor == "down"


@pytest.mark.parametrize(("unused", "status"), [((), "pass"), ((OUTPUT,), "fail")])
def test_the_model_may_return_partial_sums_only_to_its_loss(unused, status):
    parts = {OUTPUT: on_ranks(VALUE - NOISE, NOISE)}
    assert judged(parts, unused=unused, loss_may_sum=True).fields()["status"] == status


@pytest.mark.parametrize(
    ("changes", "options", "status"),
    [
        ({}, {}, "pass"),
        ({OUTPUT: NOISE}, {}, "fail"),
        ({WEIGHT.gradient: NOISE}, {}, "fail"),
        ({}, {"unused": [LAYER]}, "fail"),
        ({}, {"eps": 2.0**-7}, "inconclusive"),
    ],
)
def test_a_layer_may_mean_something_else_only_if_it_has_no_effect(changes, options, status):
    verdict = judged({LAYER: NOISE} | changes, guessed=[LAYER], **options)
    assert verdict.fields()["status"] == status


@pytest.mark.parametrize(("key", "cover"), [(LAYER, LOSS), (OUTPUT, LOSS), (LOSS, WEIGHT.gradient)])
def test_what_is_unseen_hides_no_fault_in_its_cover(key, cover):
    assert judged(unseen={key: ""}).fields()["status"] == "pass"
    fields = judged({cover: np.asarray(TRACE[cover] * 1.001)}, unseen={key: ""}).fields()
    assert (fields["status"], fields["checks"][key.check]) == ("fail", "inconclusive")


def test_the_docs_list_every_waiver_with_its_cover():
    text = (Path(__file__).parent.parent / "docs/verdict.md").read_text()
    listed = re.findall(
        r"^\| ([a-z ]+) \| (?:`(\w+)`|nothing) \|", text.split("## Waivers")[1], re.M
    )
    assert listed == [(each.name, each.covered_by or "") for each in waivers.ALL]
