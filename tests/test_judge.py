"""The judge, on arrays alone."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from parity.calibrate.noise import Calibration
from parity.calibrate.nudges import nudged
from parity.core.arrays import eps_of
from parity.core.errors import CaseError
from parity.core.holdings import CollectiveLog, Holding
from parity.core.keys import Key
from parity.core.mesh import DEFAULT_MESH, Mesh
from parity.core.pieces import Piece
from parity.judge.constants import K
from parity.judge.floors import Floor, distance
from parity.judge.placement import describe, problems, split_fraction
from parity.judge.scales import Scales
from parity.judge.tensors import Tolerance, judge
from parity.judge.verdict import Verdict

EPS = eps_of("float32")
CALIBRATED = Tolerance(EPS)


def weight(name):
    return Key.of_variable(name, name.rpartition("/")[0], "weight")


KERNEL = weight("dense/kernel").gradient
arrays = hnp.arrays(
    np.float32,
    hnp.array_shapes(min_dims=0, max_side=6),
    elements=st.floats(2**-10, 2**10, width=32) | st.floats(-(2**10), -(2**-10), width=32),
)
quickly = settings(max_examples=50, deadline=None, derandomize=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def verdict_on(reference, candidate, mesh=DEFAULT_MESH, weights=None, **options):
    verdict = Verdict(CALIBRATED, mesh, **options)
    verdict.biases = weights or {}
    verdict.compare(1, reference, candidate, Calibration(reference, EPS).floors())
    return verdict.fields()


@quickly
@given(arrays, st.sampled_from([None, -1e4, -1e9, -3e38]), st.integers(0, 999))
def test_any_one_entry_fails_just_past_the_stated_sensitivity(array, mask, place):
    if mask:
        array = np.stack([array, np.full_like(array, mask), np.full_like(array, mask)], -1)
    floor = Calibration({KERNEL: array}, EPS).floors()[KERNEL]
    row = judge(KERNEL, 1, array, array.copy(), floor, CALIBRATED)
    assert (row.status, row.gap) == ("pass", 0)
    assert row.sensitivity < 1e-4
    wrong, at = array.copy(), np.unravel_index(place % array.size, array.shape)
    wrong[at] += 1.2 * row.sensitivity * Scales.of(array).each(array)[at]
    assert judge(KERNEL, 1, array, wrong, floor, CALIBRATED).status == "fail"


@quickly
@given(arrays, st.integers(-40, 40), st.integers(0, 9))
def test_the_ratio_does_not_depend_on_scale(array, power, seed):
    other = nudged({"": array}, [""], 8 * EPS, seed)[""]
    ratios = []
    for scale in (np.float32(1), np.float32(2.0**power)):
        r, c = np.asarray(array * scale), np.asarray(other * scale)
        ratios.append(judge(KERNEL, 1, r, c, distance(r) * EPS, CALIBRATED).ratio)
    assert ratios[0] == pytest.approx(ratios[1])


@quickly
@given(arrays, st.integers(0, 9))
def test_a_nudge_moves_every_entry_by_about_eps_and_its_opposite_the_other_way(array, seed):
    up, down = (nudged({"a": array, "ids": array}, ["a"], s * EPS, seed) for s in (1, -1))
    assert up["ids"] is array
    assert np.all(np.abs(up["a"].astype(float) / array - 1) <= 1.5 * EPS)
    assert np.all(np.sign(up["a"] - array) * np.sign(down["a"] - array) == -1)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_norms_and_cosine_are_right_at_any_scale(scale):
    a, b = (normal(100_000, seed=seed) * np.float32(scale) for seed in (0, 1))
    r, c = a.astype(float), a.astype(float) + b
    row = judge(KERNEL, 1, a, a + b, Floor(), CALIBRATED)
    assert distance(a).two == pytest.approx(np.linalg.norm(r), rel=1e-5, abs=0)
    assert row.cosine == pytest.approx(r @ c / np.linalg.norm(r) / np.linalg.norm(c), rel=1e-5)


def test_one_wrong_entry_in_a_million_fails_though_the_2_norm_hides_it():
    reference = normal(1000, 1000)
    candidate = reference.copy()
    candidate[123, 456] += 1e-4
    fields = verdict_on({KERNEL: reference}, {KERNEL: candidate})
    (row,) = fields["tensors"]
    assert distance(candidate, reference).two < K * EPS * distance(reference).two
    assert (row.status, row.norm, row.max_abs_index) == ("fail", "max norm", (123, 456))
    assert fields["diagnosis"] == ["Only 1 of its 1000000 entries is wrong."]


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        ({}, "no such tensor"),
        ({KERNEL: None}, "gradient is None"),
        ({KERNEL: np.ones((1, 3), np.float32)}, "shape"),
        ({KERNEL: np.ones(3, ml_dtypes.bfloat16)}, "dtype"),
        ({KERNEL: np.float32([1, np.nan, 1])}, "non-finite"),
        ({KERNEL: np.float32([1, 1, 1]), Key.of_input("x"): np.ones(1)}, "reference has no"),
    ],
)
def test_structural_faults_fail(candidate, words):
    fields = verdict_on({KERNEL: np.ones(3, np.float32)}, candidate)
    assert fields["status"] == "fail"
    assert words in fields["message"]


def test_infinities_must_match_in_place_and_sign_and_the_rest_is_still_judged():
    reference = {KERNEL: np.float32([-np.inf, 1])}
    statuses = [
        verdict_on(reference, {KERNEL: np.float32(each)})["status"]
        for each in ([-np.inf, 1], [np.inf, 1], [-np.inf, 1.01])
    ]
    assert statuses == ["pass", "fail", "fail"]


def test_nan_in_the_reference_is_an_error():
    trace = {KERNEL: np.float32([np.nan])}
    with pytest.raises(CaseError, match="NaN in dense/kernel"):
        verdict_on(trace, trace)


@pytest.mark.parametrize("trace", [{}, {KERNEL: np.zeros((0, 3), np.float32)}, {KERNEL: None}])
def test_comparing_nothing_is_an_error(trace):
    with pytest.raises(CaseError, match="nothing was compared"):
        verdict_on(trace, trace)


def test_ignoring_is_visible_and_must_match_something():
    reference = {KERNEL: normal(4), weight("dense/bias").gradient: normal(4)}
    candidate = reference | {KERNEL: normal(4, seed=1)}
    fields = verdict_on(reference, candidate, ignore={"kernel": "it is known"})
    assert (fields["status"], fields["notes"]) == ("pass", ["Ignored dense/kernel: it is known"])
    with pytest.raises(CaseError, match="matches no tensor"):
        verdict_on(reference, candidate, ignore={"kernal": "a slip"})
    with pytest.raises(CaseError, match="nothing was compared"):
        verdict_on(reference, candidate, ignore={".*": "everything"})


def test_a_floor_too_high_to_see_a_tenth_is_inconclusive_but_can_still_fail():
    array = normal(50)
    floor = distance(array) * 0.05
    assert judge(KERNEL, 1, array, array, floor, CALIBRATED).status == "inconclusive"
    assert judge(KERNEL, 1, array, 2 * array, floor, CALIBRATED).status == "fail"
    assert judge(KERNEL, 1, array, array, floor, Tolerance(eps_of("bfloat16"))).status == "pass"


@pytest.mark.parametrize("with_twin", [True, False])
def test_a_gradient_that_is_truly_zero_is_judged_at_its_layers_scale(with_twin):
    bias = weight("dense/bias").gradient
    reference = {KERNEL: normal(8, 8), bias: np.float32([2e-8])}
    calibration = Calibration(reference, EPS)
    calibration.add(reference | {bias: np.float32([-1e-8])})
    if with_twin:
        calibration.add_twin({KERNEL: reference[KERNEL].astype(float), bias: np.array([1e-17])})
    floor = calibration.floors()[bias]
    statuses = [
        judge(bias, 1, reference[bias], np.float32([each]), floor, CALIBRATED).status
        for each in (4e-7, 1e-4)
    ]
    assert statuses == ["pass", "fail"]


def test_a_layer_whose_gradient_has_merely_vanished_is_still_judged_at_its_own_scale():
    faint = weight("first/kernel").gradient
    reference = {KERNEL: normal(8, 8), faint: normal(8, 8) * 1e-9}
    fields = verdict_on(reference, reference | {faint: reference[faint] * 1.001})
    assert fields["first_divergence"].tensor == "first/kernel"


def test_fixed_tolerances_are_entrywise_and_the_one_left_out_is_zero():
    reference, candidate = np.float32([0, 100]), np.float32([0.01, 101])
    statuses = [
        judge(KERNEL, 1, reference, candidate, Floor(), Tolerance(EPS, *each)).status
        for each in ((0.02, 0.01), (0.02, None), (None, 0.5), (1.0, None))
    ]
    assert statuses == ["pass", "fail", "fail", "pass"]


def on_ranks(*arrays, along=None):
    return [Piece(rank, each, along=along) for rank, each in enumerate(arrays)]


R, BIAS, PART = normal(16, 12), normal(12, seed=1), normal(16, 12, seed=2)


@pytest.mark.parametrize(
    ("candidate", "words"),
    [
        (2 * R, "N, the world size"),
        (R / 2, "1/N"),
        ((R - BIAS) / 2 + BIAS, "But for a bias"),
        (R + BIAS, "offset equal to 1 × down/bias"),
        (np.roll(R, 6, axis=1), "wrong order along axis 1"),
        (R.T.reshape(R.shape), "wrong order"),
        (np.vstack([PART[:1], R[:-1]]), "shifted by one position along axis 0, to the later"),
        (np.vstack([R[:3], PART[3:4], R[4:]]), "only at index 3 of axis 0"),
        (on_ranks(R[:, :5], PART[:, 5:], along=1), "slice of rank 1, along axis 1"),
        (on_ranks(PART, R - PART), "sum to the reference"),
        (on_ranks(PART + BIAS, R - PART), "sum to the reference"),
        (on_ranks(R, PART), "wrong on rank 1 only"),
    ],
)
def test_the_form_of_a_difference_is_named(candidate, words):
    fields = verdict_on({KERNEL: R}, {KERNEL: candidate}, weights={"down/bias": BIAS})
    assert words in " ".join(fields["diagnosis"])


def test_no_rank_is_blamed_for_a_tensor_that_nobody_split():
    fields = verdict_on({KERNEL: R}, {KERNEL: np.hstack([R[:, :6], PART[:, 6:]])})
    assert (fields["status"], fields["diagnosis"]) == ("fail", [])
    assert fields["tensors"][0].heat_map.column_boundaries == []


def test_a_fused_kernel_is_cut_where_its_pieces_say():
    """Each rank has two columns of each of three kernels. An even cut would blame both."""
    columns = [(0, 1, 4, 5, 8, 9), (2, 3, 6, 7, 10, 11)]
    pieces = [
        Piece(r, each[:, c], (range(16), c))
        for r, (each, c) in enumerate(zip((PART, R), columns, strict=True))
    ]
    fields = verdict_on({KERNEL: R}, {KERNEL: pieces})
    assert fields["diagnosis"] == ["It is wrong only in the slice of rank 0, along axis 1."]
    assert fields["tensors"][0].heat_map.column_boundaries == [2, 4, 6, 8, 10]


GRID = Mesh.named({"data": 2, "model": 2})


def test_replicas_of_a_split_tensor_are_compared_and_the_one_that_parts_is_named():
    halves = [(range(16), range(6)), (range(16), range(6, 12))]
    arrays = [R[:, :6], R[:, 6:], R[:, :6], R[:, 6:] + np.float32(1e-3) * PART[:, 6:]]
    pieces = [Piece(rank, each, halves[rank % 2]) for rank, each in enumerate(arrays)]
    fields = verdict_on({weight("w"): R}, {weight("w"): pieces}, GRID)
    assert fields["checks"] == {"update": "fail", "replicas": "fail"}
    assert fields["first_divergence"].check == "replicas"
    assert "rank 3 (data=1, model=1) differs from rank 1 (data=0, model=1)" in fields["message"]
    assert "slice of rank 3 (data=1, model=1)," in fields["diagnosis"][0]


@pytest.mark.parametrize(("axis", "order"), [("model", [0, 1, 0, 1]), ("data", [0, 0, 1, 1])])
def test_the_axis_of_a_missing_sum_is_named(axis, order):
    terms = [PART, R - PART]
    fields = verdict_on({KERNEL: R}, {KERNEL: on_ranks(*(terms[each] for each in order))}, GRID)
    assert f"a sum over the mesh axis '{axis}' is missing" in fields["diagnosis"][0]


def test_a_formless_difference_gets_no_story():
    assert verdict_on({KERNEL: R}, {KERNEL: R + 0.1 * PART})["diagnosis"] == []


def test_the_first_divergence_is_set_apart_from_what_is_downstream():
    keys = [Key.of_layer("a"), Key.of_layer("b"), Key.of_layer("c"), KERNEL]
    fields = verdict_on(dict.fromkeys(keys, R), {keys[0]: R} | dict.fromkeys(keys[1:], PART))
    first = fields["first_divergence"]
    assert (first.layer, first.step, first.direction) == ("b", 1, "forward")
    assert [row.downstream for row in fields["tensors"]] == [False, False, True, True]


def test_placement_goes_by_the_evidence_and_not_by_the_plan():
    halves, wholes = [(4, 2)] * 2, [(4, 4)] * 2
    holdings = [
        Holding(weight("honest"), (4, 4), halves, "split"),
        Holding(weight("whole"), (4, 4), wholes, "split"),
        Holding(weight("gathers"), (4, 4), halves, "split"),
        Holding(weight("admits it"), (4, 4), halves, "gathered"),
        Holding(weight("honest").slot("momentum"), (4, 4), wholes),
    ]
    log = CollectiveLog({"all-gather": 2}, frozenset({"gathers", "admits it"}))
    assert [key.name for key, _ in problems(holdings, 2, log)] == [
        "whole",
        "gathers",
        "honest:momentum",
    ]
    assert split_fraction(describe(holdings, log)) == 0.25
    assert describe(holdings, None)[0].only_declared


def test_the_judge_the_command_line_and_the_plugin_import_no_framework():
    modules = "judge.verdict", "cli.session", "pytest_plugin.items", "report", "session.api"
    code = f"import sys, {', '.join(f'parity.{each}' for each in modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"keras", "jax", "torch", "tensorflow"} & set(loaded)


@pytest.mark.parametrize("rows", [320, 8192])
@pytest.mark.parametrize(
    "key", [Key.of_layer("pool"), KERNEL, Key.of_variable("norm/mean", "norm", "buffer")]
)
def test_a_long_sum_may_be_added_in_any_order_but_not_be_off_by_1e_4(rows, key):
    terms = normal(rows, 16) + 1
    exact = terms.sum(axis=0, dtype=np.float64).astype(np.float32)
    one_by_one = np.cumsum(terms, axis=0, dtype=np.float32)[-1]
    assert distance(one_by_one, exact).two > 1.5 * EPS * distance(exact).two

    def status(found):
        output = {Key.of_layer("block"): terms}
        return verdict_on(output | {key: exact}, output | {key: found})["status"]

    assert (status(one_by_one), status(exact * np.float32(1.0001))) == ("pass", "fail")


def test_equal_terms_round_alike_and_only_they_widen_the_floor():
    terms = np.tile(normal(16), (2000, 1))
    exact = {KERNEL: terms.sum(axis=0, dtype=np.float64).astype(np.float32)}
    one_by_one = {KERNEL: np.cumsum(terms, axis=0, dtype=np.float32)[-1]}
    for rows, status in ((terms, "pass"), (normal(2000, 16), "fail")):
        output = {Key.of_output(): rows}
        assert verdict_on(output | exact, output | one_by_one)["status"] == status


@pytest.mark.parametrize("noise", [0.03, 0.05, 0.2, 1.0])
@pytest.mark.parametrize("seed", range(5))
def test_in_16_bits_a_formless_difference_is_neither_an_order_nor_a_few_entries(noise, seed):
    reference = normal(32, 16, seed=seed)
    found = (reference + noise * normal(32, 16, seed=9)) / np.hypot(1, noise)
    reference, found = ({KERNEL: each.astype(ml_dtypes.bfloat16)} for each in (reference, found))
    verdict = Verdict(Tolerance(eps_of("bfloat16")), DEFAULT_MESH)
    verdict.compare(1, reference, found, Calibration(reference, eps_of("bfloat16")).floors())
    assert verdict.fields()["diagnosis"] == []


def test_a_factor_that_grows_from_layer_to_layer_is_named():
    keys = [weight(f"{layer}/kernel").gradient for layer in "cba"]
    found = {key: R * 2**depth for depth, key in enumerate(keys, 1)}
    assert "(2 at c, 4 at b, 8 at a)" in verdict_on(dict.fromkeys(keys, R), found)["diagnosis"][1]
