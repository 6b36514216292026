"""Each engine on its example. The tests are in order of backend, so that workers are shared."""

import contextlib
import runpy
import sys
from pathlib import Path

import pytest

from parity.core.mesh import Mesh
from parity.session.executor import Executor
from parity.session.selection.expand import jobs_for
from parity.session.selection.settings import Settings
from parity.session.selection.targets import cases_of

ROOT = Path(__file__).parent.parent
OURS = "tests/engines_cases.py"
jax, tensorflow, torch = map(pytest.mark.needs, ("jax", "tensorflow", "torch"))


@pytest.fixture(scope="module")
def run():
    executor = Executor(timeout=900)

    def run(target, backend, steps=1, accumulate=1, **axes):
        """`target` is `file.py:function`, or `example:function`."""
        if ".py" not in target:
            target = "examples/engine_" + target.replace(":", ".py:")
        cases = cases_of([str(ROOT / target)], executor, backend)
        axes = {name: (value,) for name, value in axes.items()}
        settings = Settings(backend=(backend,), steps=steps, accumulate=accumulate, **axes)
        [job] = jobs_for(cases[:1], settings)
        return executor.run(job)

    yield run
    executor.close()


def passes(result):
    assert result.status == "pass", f"{result}\n{result.details}"
    return result


def fails(result, check, tensor):
    assert result.status == "fail", f"{result}\n{result.details}"
    assert (result.first_divergence.check, result.first_divergence.tensor) == (check, tensor)
    return result


def notes(result):
    return " ".join(result.notes)


@jax
def test_model_parallel_runs_our_plan_on_shards(run):
    result = passes(run("model_parallel:our_plan", "jax", steps=2))
    assert result.collectives == {"all-reduce": 2}
    assert result.plan[0].local_shapes == [(8, 16), (8, 16)]
    assert result.checks["placement"] == result.checks["replicas"] == "pass"


@jax
def test_a_pattern_that_matches_nothing_fails_placement(run):
    result = fails(run("model_parallel:misspelt_layout", "jax"), "placement", "layout")
    assert "'down/kernel' matches nothing" in result.message
    assert "'mlp/down/kernel'" in result.message
    assert "left replicated: down/kernel (46%" in notes(result)
    assert "2 (2 all-reduce) with our plan" in notes(result)


@jax
def test_a_layout_map_keeps_its_own_mesh_and_may_name_a_layers_output(run):
    result = passes(
        run(f"{OURS}:layout_map", "jax", engine="keras-model-parallel", mesh=Mesh((4,)))
    )
    assert result.plan[0].local_shapes == [(4, 8)] * 4


@jax
def test_a_layout_and_our_plan_are_counted_on_the_same_two_axes(run):
    result = passes(run("model_parallel:two_axes", "jax", accumulate=2))
    assert result.plan[0].local_shapes == [(4, 16)] * 4
    assert "on batch=2,model=2: 7 (4 all-gather, 3 all-reduce) with this" in notes(result)
    assert "3 (3 all-reduce) with our plan" in notes(result)  # along `model` alone it takes 2


@jax
def test_a_third_partys_engine(run):
    engine = f"{ROOT}/examples/engine_third_party.py:ENGINE"
    result = passes(run("third_party:mlp", "jax", engine=engine))
    assert result.engine == "data-parallel"
    assert result.checks["replicas"] == "pass"
    assert "placement" not in result.checks


@jax
def test_a_third_partys_engine_must_prove_that_it_shards(run, tmp_path):
    (file := tmp_path / "idle.py").write_text(
        "import parity\nENGINE = parity.Engine.wrapping('idle', lambda model, size: model)"
    )
    fails(run("third_party:mlp", "jax", engine=f"{file}:ENGINE"), "placement", "weights")


@jax
def test_jit_on_jax(run):
    assert "Graph capture and replay is skipped" in notes(passes(run("jit:dense", "jax")))
    fails(run(f"{OURS}:wrong_when_traced", "jax", engine="jit"), "forward", "scale")


@tensorflow
def test_jit_on_tensorflow(run):
    passes(run("jit:dense", "tensorflow"))
    skipped = run(f"{OURS}:eager_only", "tensorflow", engine="jit")
    assert skipped.status == "skip"
    assert "supports_jit is False for up" in skipped.message


@tensorflow
def test_mirrored_finds_that_keras_clips_each_replicas_gradient(run):
    result = fails(run("mirrored:clipped", "tensorflow"), "update", "dense/kernel")
    assert "global_clipnorm" in result.message
    assert "survives in float64" in " ".join(result.diagnosis)
    assert passes(run("mirrored:unclipped", "tensorflow")).checks["replicas"] == "pass"


@tensorflow
def test_batch_statistics_must_be_synchronized(run):
    result = fails(run("mirrored:batch_norm", "tensorflow"), "forward", "norm")
    assert "synchronized=True" in result.message
    passes(run("mirrored:synchronized_batch_norm", "tensorflow", mesh=Mesh((3,))))


@tensorflow
def test_an_uneven_batch_is_weighed_wrongly(run):
    result = fails(run(f"{OURS}:uneven_batch", "tensorflow", engine="mirrored"), "loss", "loss")
    assert "9 does not divide among 2" in result.message


@tensorflow
def test_a_strategy_that_cannot_accumulate_says_so(run):
    result = run(f"{OURS}:mlp", "tensorflow", accumulate=2, engine="mirrored")
    assert (result.status, "can't accumulate" in result.message) == ("skip", True)


@tensorflow
def test_replicas_are_joined_along_the_batch_axis_alone(run):
    result = passes(run(f"{OURS}:tagger", "tensorflow", engine="mirrored"))
    shapes = {row.name: tuple(row.shape) for row in result.tensors if row.check == "forward"}
    assert (shapes["positions"], shapes["mix#2"]) == ((4, 8), (8, 4, 8))


@tensorflow
@pytest.mark.parametrize("engine", ["one-device", "central-storage", "multi-worker"])
def test_the_other_strategies(run, engine):
    result = passes(run("strategies:mlp", "tensorflow", engine=engine))
    assert any(row.name.startswith("input:") for row in result.tensors)
    assert ("replicas" in result.checks) == (engine == "multi-worker")
    assert sys.platform != "linux" or "every network interface" not in notes(result)


@tensorflow
@jax
def test_cross_backend_finds_that_adam_steps_wrongly_on_repeated_ids(run):
    result = fails(run("cross_backend:repeated_ids", "tensorflow"), "update", "table/embeddings")
    assert "sparse" in result.message
    passes(run("cross_backend:distinct_ids", "tensorflow", steps=2))


@tensorflow
@jax
def test_a_backend_cannot_widen_its_own_floor(run):
    result = run(f"{OURS}:wrong_on_tensorflow", "tensorflow", engine="cross-backend")
    fails(result, "forward", "scale")


@pytest.mark.on_backends("tensorflow")
def test_the_gradients_of_squares_in_each_nesting():
    import tensorflow as tf

    loops = runpy.run_path(str(ROOT / "cases/loops.py"))
    x = tf.constant([5.0, 6.0, 7.0, 8.0])
    for nesting in loops["NESTINGS"]:
        batches = loops["per_replica_gradients"](tf.square, x, [], 2, 2, nesting)
        assert [each.numpy().tolist() for (each,) in batches] == [[10, 12], [14, 16]]


@pytest.mark.needs("tensorflow")
def test_a_loop_that_cannot_be_compiled_whole_is_a_skip_with_its_reason():
    from parity.core.jobs import Case, Job, Source
    from parity.session.executor import Executor

    source = Source("function", str(ROOT / "cases/loops.py"), "squares")
    job = Job(Case("", "squares", "squares", "op", source), "tensorflow", mode="compiled")
    with contextlib.closing(Executor()) as executor:
        result = executor.run(job)
    assert result.status == "skip"
    assert result.message == "a Python loop over a dataset cannot be compiled whole"


@pytest.mark.on_backends("tensorflow")
def test_a_missing_reference_backend_names_its_extra():
    from types import SimpleNamespace
    from unittest import mock

    from parity.core.errors import Skip
    from parity.core.jobs import Case, Job, Source
    from parity.subjects.keras import other_backend

    job = Job(Case("", "a", "a", "a", Source("pickle")), "tensorflow", "cross-backend")
    with (
        mock.patch("parity.core.axes.installed_backends", return_value=("tensorflow",)),
        pytest.raises(Skip, match=r"keras-parity\[jax\]"),
    ):
        other_backend.reference(SimpleNamespace(job=job))


@torch
def test_model_parallel_on_torchs_ranks(run):
    result = passes(run("model_parallel:own_layout", "torch"))
    assert result.plan[0].local_shapes == [(8, 16), (8, 16)]
    assert result.collectives and result.split_fraction > 0.9


@torch
def test_model_parallel_on_two_axes_of_torchs_ranks(run):
    assert passes(run("model_parallel:two_axes", "torch")).plan[0].local_shapes == [(4, 16)] * 4


@torch
def test_data_parallel_gives_each_of_torchs_ranks_its_own_rows(run):
    assert passes(run("data_parallel:mlp", "torch")).checks["replicas"] == "pass"
    result = fails(run("data_parallel:batch_norm", "torch"), "forward", "norm")
    assert "only its share of the batch" in result.message


@torch
def test_micro_batches_are_judged_against_one_pass(run):
    result = passes(run(f"{OURS}:clipped_adam", "torch", steps=2, accumulate=4))
    assert result.checks["state"] == result.checks["checkpoint"] == "pass"
    faulty = f"{OURS}:sums_its_micro_batches"
    passes(run(faulty, "torch"))
    fails(run(faulty, "torch", accumulate=2), "update", "up/kernel")


@torch
@pytest.mark.parametrize(
    ("target", "status", "reason"),
    [
        (f"{OURS}:summed_loss", "skip", "own loss is not the mean of theirs"),
        (f"{OURS}:scheduled", "skip", "schedule"),
        (f"{OURS}:own_train_step", "skip", "own train_step"),
        (f"{OURS}:batch_norm", "skip", "every pass changes norm/moving_mean"),
        (f"{OURS}:uneven_batch", "error", "9 does not make 2 equal micro-batches"),
    ],
)
def test_where_micro_batches_do_not_apply_the_job_says_why(run, target, status, reason):
    result = run(target, "torch", accumulate=2)
    assert (result.status, reason in result.message) == (status, True), result


@torch
def test_a_layers_output_is_read_before_it_is_changed_in_place(run):
    result = passes(run(f"{OURS}:scaled_in_place", "torch"))
    assert "block/dense" in [row.name for row in result.tensors]


@torch
@pytest.mark.slow
def test_torch_compile_has_to_compile(run):
    result = run("jit:dense", "torch")
    if result.status == "skip":
        pytest.skip(result.message)
    assert "1 graph(s) of torch.compile" in notes(passes(result))
    hidden = run(f"{OURS}:hidden_from_torch_compile", "torch", engine="jit")
    assert hidden.status == "error"
    assert "fell back to eager" in hidden.message


@pytest.mark.on_backends("tensorflow")
def test_an_error_inside_tf_function_is_summed_up_by_its_cause():
    import tensorflow as tf

    from parity.core.errors import summary_of

    @tf.function
    def step():
        raise ValueError("the cause")

    with pytest.raises(ValueError, match="the cause") as raised:
        step()
    assert summary_of(raised.value) == "ValueError: the cause"


@pytest.mark.on_backends("torch")
@pytest.mark.parametrize("filtered", [False, True])
def test_an_error_in_a_layer_that_is_being_built_keeps_its_message(filtered):
    import keras

    from parity.core.errors import summary_of

    class Picky(keras.Layer):
        def call(self, x):
            raise ValueError("give me an odd width")

    if filtered:
        keras.config.enable_traceback_filtering()
    try:
        with pytest.raises(ValueError) as raised:
            Picky(name="picky")(keras.Input((4,)))
    finally:
        keras.config.disable_traceback_filtering()
    summary = summary_of(raised.value)
    assert summary.endswith("give me an odd width") and "Picky" in summary and len(summary) < 200
