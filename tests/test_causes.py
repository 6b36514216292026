"""A failure gets a cause from what else passed, and a hint only where its evidence was seen."""

import runpy
import shlex
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from parity.calibrate.noise import Calibration
from parity.core.arrays import eps_of
from parity.core.cases import Options
from parity.core.jobs import Case, Job, Source
from parity.core.keys import LOSS, Key
from parity.core.mesh import DEFAULT_MESH, Mesh
from parity.core.pieces import Piece
from parity.core.records import Divergence, TensorResult, WeightPlacement
from parity.judge.causes.evidence import Setting
from parity.judge.tensors import Tolerance
from parity.judge.verdict import Verdict
from parity.loop import narrowing
from parity.selftest import faults
from parity.subjects.script import narrowing as of_scripts
from parity.subjects.script.request import Script

MEASURE = Path(__file__).parents[1] / "benchmarks" / "causes"
R, NOISE = np.random.default_rng(0).standard_normal((2, 16, 12), np.float32)
WEIGHTS = {name: Key.of_variable(f"{name}.w", name, "weight") for name in "abcd"}
GRADIENTS = {name: WEIGHTS[name].gradient for name in "dcba"}
OUTPUTS = {name: Key.of_layer(name) for name in "abcd"}
MEAN = Key.of_variable("a.mean", "a", "buffer")
STEP = dict.fromkeys(OUTPUTS.values(), R) | {LOSS: np.array(2, "float32")}
STEP |= dict.fromkeys([*GRADIENTS.values(), *WEIGHTS.values(), MEAN], R)
OFF = R + NOISE


def said(changes, step=1, micro_batches=1, reference=STEP, **setting):
    verdict = Verdict(Tolerance(eps_of("float32")), DEFAULT_MESH)
    verdict.micro_batches, verdict.setting = micro_batches, Setting(**setting)
    floors = Calibration(reference, eps_of("float32")).floors()
    verdict.compare(step, reference, reference | changes, floors)
    return " ".join(verdict.fields()["diagnosis"])


def each(keys, value, names="abcd"):
    return {keys[name]: value for name in names}


def in_halves(array):
    return [Piece(rank, part, along=1) for rank, part in enumerate(np.split(array, 2, 1))]


WRONG_LOSS = {LOSS: np.array(2.2, "float32")}
CAUSES = [
    ("another constant or formula in b", {OUTPUTS["b"]: R + NOISE / 1000}, {}),
    ("compare what b computes", {OUTPUTS["b"]: OFF}, {}),
    ("b works on shards", {OUTPUTS["b"]: OFF, WEIGHTS["b"]: in_halves(R)}, {}),
    ("b may keep something stale", {OUTPUTS["b"]: OFF}, {"step": 2}),
    (
        "needs from the ranks before it",
        {OUTPUTS["b"]: in_halves(np.hstack([R[:, :6], OFF[:, 6:]]))},
        {"splits_batch": True},
    ),
    ("only the number differs", WRONG_LOSS, {}),
    ("what the loss is divided", WRONG_LOSS | each(GRADIENTS, R * 1.1), {}),
    ("the loss's own terms", WRONG_LOSS | each(GRADIENTS, OFF), {}),
    ("a mean of means", WRONG_LOSS | each(GRADIENTS, OFF), {"splits_batch": True}),
    (
        "the loss's own terms",
        WRONG_LOSS | each(GRADIENTS, OFF),
        {"splits_batch": True, "weighs_alike": True},
    ),
    ("No gradient reaches it", {GRADIENTS["b"]: 0 * R}, {}),
    ("off by this one factor", each(GRADIENTS, R * 1.1), {}),
    ("look at the clipping", each(GRADIENTS, R * 1.1), {"shrinks_gradients": True}),
    (
        "through clipping. The error stays in b:",
        each(GRADIENTS, R * 1.1) | {GRADIENTS["b"]: OFF},
        {"shrinks_gradients": True},
    ),
    (
        "The error stays in b:",
        each(GRADIENTS, R * 1.1) | {GRADIENTS["b"]: R * 1.5},
        {"shrinks_gradients": True},
    ),
    ("backward pass of the loss", each(GRADIENTS, OFF), {}),
    ("micro-batches' gradients add up", each(GRADIENTS, OFF), {"micro_batches": 2}),
    ("without zero_grad", each(GRADIENTS, OFF), {"step": 2}),
    ("The error stays in c:", {GRADIENTS["c"]: OFF}, {}),
    ("right as far as d.w, and wrong from c.w on", each(GRADIENTS, OFF, "abc"), {}),
    ("did not move", {WEIGHTS["b"]: 0 * R}, {}),
    ("look at the learning rate", each(WEIGHTS, R * 2), {}),
    ("compare the optimizers", each(WEIGHTS, OFF), {}),
    ("only a.w, c.w moved wrongly", each(WEIGHTS, OFF, "ac"), {}),
    ("only split weights move wrongly", each(WEIGHTS, in_halves(OFF), "ac"), {}),
    ("how this variable is updated", {MEAN: OFF}, {}),
]


@pytest.mark.parametrize(("words", "changes", "options"), CAUSES, ids=[c[0] for c in CAUSES])
def test_the_cause_follows_from_what_passed(words, changes, options):
    assert words in said(changes, **options)


@pytest.mark.parametrize(("value", "words"), [(0 * R, "not saved"), (OFF, "named and merged")])
def test_lost_state_is_told_from_state_that_is_merged_wrongly(value, words):
    key = WEIGHTS["a"].under("checkpoint")
    assert words in said({key: value}, reference={key: R})


@pytest.mark.parametrize(("later", "words"), [(OFF, "Reduce them before"), (R, "is missing")])
def test_a_reduction_after_clipping_is_told_from_none(later, words):
    clipped = replace(WEIGHTS["d"].under("update", "clipped gradient"), role="named")
    changes = {GRADIENTS["d"]: [Piece(0, R + NOISE), Piece(1, R - NOISE)]}
    changes[clipped] = [Piece(0, OFF), Piece(1, later)]
    assert words in said(changes, reference=STEP | {clipped: R})


@pytest.mark.parametrize(("value", "is_a_count"), [(2, True), (0.5, False)])
def test_only_a_whole_number_is_taken_for_a_count_of_steps(value, is_a_count):
    slot, one = WEIGHTS["a"].slot("n"), np.array(1, "float32")
    text = said(each(WEIGHTS, OFF) | {slot: one * value}, reference=STEP | {slot: one})
    assert ("step too many" in text) == is_a_count


def test_a_form_that_has_a_cause_gets_no_vaguer_one():
    assert said(each(GRADIENTS, R * 2)).endswith("may be done once too often.")


def test_a_factor_in_an_update_is_not_blamed_on_a_collective():
    text = said(each(WEIGHTS, R * 2))
    assert "N, the world size" in text
    assert "sum over the ranks" not in text


def test_nothing_is_inferred_from_tensors_that_the_user_has_named():
    keys = [Key.named(check, "x") for check in ("forward", "loss", "gradient", "update", "state")]
    assert [said({key: OFF}, reference={key: R}) for key in keys] == [""] * len(keys)


JOB = Job(Case("c.py", "f", "f", "f", Source("function", "/c.py", "f")), "torch")


@pytest.mark.parametrize(
    ("check", "axes", "flags"),
    [
        ("loss", {"dtype": "mixed_bfloat16"}, "--dtype float32"),
        ("loss", {"mode": "compiled"}, "--mode eager"),
        ("update", {"optimizer": "adam"}, "--optimizer sgd"),
        ("loss", {"optimizer": "adam", "mesh": Mesh((4,))}, "--world-size 2"),
        ("loss", {"mesh": Mesh.named("data=2,model=2")}, "--mesh data=1,model=2"),
        ("loss", {"accumulate": 2}, "needs micro-batches"),
    ],
)
def test_a_cases_next_command_takes_one_thing_away(check, axes, flags):
    first = Divergence(check=check, tensor="x", step=1)
    (sentence,) = narrowing.next_command(replace(JOB, **axes), first)
    assert flags in sentence


def test_no_command_is_offered_that_the_case_would_not_run():
    job = replace(JOB, mesh=Mesh((4,)))
    pinned = replace(job, case=replace(JOB.case, options=Options(meshes=(job.mesh,))))
    in_memory = replace(job, case=replace(JOB.case, source=Source("pickle")))
    first = Divergence(check="loss", tensor="x", step=1)
    assert [narrowing.next_command(job, first) for job in (JOB, pinned, in_memory)] == [[]] * 3


@pytest.mark.parametrize(
    ("reference", "ranks", "state", "fewer"),
    [
        ("python t.py", 2, "replicated", 1),
        ("torchrun --nproc-per-node 1 t.py", 4, "replicated", 2),
        ("torchrun --nproc-per-node 1 t.py", 2, "replicated", None),
        ("python t.py", 2, "split", None),
    ],
)
def test_a_scripts_next_command_has_fewer_ranks(reference, ranks, state, fewer):
    script = Script(reference, f"torchrun --nproc-per-node {ranks} t.py")
    first = TensorResult(check="loss", name="loss", step=1, status="fail")
    plan = [WeightPlacement(name="w", shape=(2,), state=state, local_shapes=[(2,)] * ranks)]
    offered = [shlex.split(s)[-1] for s in of_scripts.next_command(script, first, ranks, plan)]
    assert offered == ([f"torchrun --nproc-per-node {fewer} t.py"] if fewer else [])


def test_the_measure_credits_only_the_first_kind_of_the_first_cause():
    outcome = runpy.run_path(str(MEASURE / "score.py"))["outcome"]

    def of(*sentences):
        return outcome({"message": "gap 1", "diagnosis": sentences}, ["settings"])[0]

    assert of("It is a bug.", "So look at the learning rate.") == "right"
    assert of("It is a bug.") == "no cause"
    assert of("So look at the clipping, and at the learning rate.") == "wrong hint"
    assert of("It is a mean of means.", "So look at the learning rate.") == "confidently wrong"


def test_every_planted_fault_is_labelled_with_known_kinds():
    kinds = tomllib.loads((MEASURE / "kinds.toml").read_text())
    labels = {p.stem: tomllib.loads(p.read_text()) for p in MEASURE.glob("labels_*.toml")}
    for own in (own for group in labels.values() for own in group.values()):
        assert 1 <= len(own) <= 2 and set(own) <= set(kinds)
    tables = [*vars(faults).values(), *faults.JAX_SCRIPTS.values()]
    planted = {p.name for table in tables if isinstance(table, tuple) for p in table if p.check}
    assert planted == set(labels["labels_selftest"])
