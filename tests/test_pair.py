"""`Pair`'s verdict. Most of it is the same on every backend, and is tested on the cheapest."""

import numpy as np
import pytest

from parity import Pair
from parity.core.errors import CaseError

on_one_backend = pytest.mark.on_backends("tensorflow")


def same(tensors, function):
    return Pair(tensors, function, lambda t, world: function(t))


@pytest.mark.on_backends
def test_each_call_gets_fresh_tensors_of_the_backend_in_the_dtype_of_the_run(backend):
    import keras
    from functions_support import judged, normal

    def function(t):
        assert all(keras.ops.is_tensor(each) for each in t.values())
        assert keras.ops.dtype(t["x"]) in ("bfloat16", "float64")
        assert keras.ops.dtype(t["ids"]) == "int32"
        assert keras.ops.all(t["mask"] == keras.ops.round(t["mask"])), "a mask was nudged"
        x = t.pop("x")
        x *= 2  # in place on torch
        return {"y": x * t["mask"], "ids": t["ids"]}

    tensors = normal(x=(4,)) | {"ids": np.arange(4, dtype="int32"), "mask": np.ones(4)}
    pair = Pair(tensors, function, lambda t, world: function(t))
    result = judged(pair, backend, dtype="mixed_bfloat16")
    assert result.status == "pass"
    assert [row.name for row in result.tensors if row.check == "outputs"] == ["y", "ids"]
    assert set(result.times) == {"reference", "candidate"}


@pytest.mark.on_backends
def test_random_functions_are_seeded_alike(backend):
    import keras
    from functions_support import judged, normal

    def function(t):
        return {"y": keras.random.dropout(t["x"], 0.5) + float(np.random.rand())}

    result = judged(Pair(normal(x=(8, 8)), function, lambda t, world: function(t)), backend)
    assert result.status == "pass"
    assert result.sensitivity["outputs"] < 1e-5


@on_one_backend
def test_a_twin_that_is_not_float64_throughout_is_not_used(backend):
    import tensorflow as tf
    from functions_support import NO_PLACEMENT, judged, normal, said

    def through_float32(x):
        return tf.cast(tf.tanh(tf.cast(x, "float32")), x.dtype)

    for function, cause in [
        (lambda x: x + through_float32(x), "computed in a narrower type"),
        (lambda x: tf.cast(x, "float32"), "y is float32"),
        (lambda x: x + tf.ones(8), "raises InvalidArgumentError"),
        (lambda x: x + 1e-4 * tf.random.normal([8], dtype=x.dtype), "other random numbers"),
        (tf.tanh, None),
    ]:
        result = judged(same(normal(x=(8,)), lambda t, f=function: {"y": f(t["x"])}), backend)
        assert result.status == "pass"
        assert result.sensitivity["outputs"] < 1e-5
        assert cause in said(result) if cause else result.notes == [NO_PLACEMENT]


@on_one_backend
def test_a_true_zero_passes_and_a_small_tensor_is_still_judged(backend):
    import tensorflow as tf
    from functions_support import failed, judged, normal, rows

    def function(t, order=1, leak=0.0, factor=1.0, narrow=False):
        x = t["x"][::order]
        centred = x - tf.reduce_mean(x, axis=0)
        found = {
            "y": centred[::order],
            "zero": tf.reduce_sum(centred, axis=0) + leak,
            "small": 1e-12 * factor * t["x"],
        }
        return {name: tf.cast(y, "float32") if narrow else y for name, y in found.items()}

    for narrow in (False, True):  # with a twin, and without

        def run(narrow=narrow, **fault):
            pair = Pair(
                normal(x=(24, 3)),
                lambda t: function(t, narrow=narrow),
                lambda t, world: function(t, -1, narrow=narrow, **fault),
            )
            return judged(pair, backend)

        result = run()
        assert (result.status, rows(result)["zero"].note) == ("pass", "truly zero")
        assert failed(run(leak=1e-3, factor=1.001)) == ["zero", "small"]


@on_one_backend
def test_a_tie_in_relu_neither_blinds_the_check_nor_fails_it(backend):
    import tensorflow as tf
    from functions_support import judged, normal, said

    tensors = normal(a=(8, 8), u=(8, 8))
    tensors["b"] = tensors["a"] * np.where(np.eye(8), 1, 0.5)

    def pair(step):
        def gradient(t, step):
            return {"gradient": t["u"] * step(t["a"] - t["b"])}

        return Pair(
            tensors,
            lambda t: gradient(t, lambda z: tf.cast(z > 0, z.dtype)),
            lambda t, world: gradient(t, step),
        )

    result = judged(pair(lambda z: tf.cast(z >= 0, z.dtype)), backend)
    assert result.status == "pass"
    assert "tie in ReLU" in said(result)
    assert judged(pair(lambda z: 1.0001 * tf.cast(z > 0, z.dtype)), backend).status == "fail"


@on_one_backend
def test_many_lone_numbers_summed_in_another_order_pass(backend):
    import tensorflow as tf
    from functions_support import judged, normal

    def sums(x):
        return {str(i): each for i, each in enumerate(tf.unstack(tf.cumsum(x, axis=0)[-1]))}

    pair = Pair(normal(x=(64, 300)), lambda t: sums(t["x"]), lambda t, world: sums(t["x"][::-1]))
    assert judged(pair, backend).status == "pass"


@on_one_backend
def test_the_diagnosis_says_whether_the_gap_survives_in_float64(backend):
    from functions_support import judged, normal, said

    for candidate, sentence in [
        (lambda x: x * 1.01, "survives in float64"),
        (lambda x: (x + 1000) - 1000, "shrinks in float64"),
    ]:
        pair = Pair(normal(x=(8,)), dict, lambda t, world, f=candidate: {"x": f(t["x"])})
        result = judged(pair, backend)
        assert result.status == "fail"
        assert sentence in said(result)


@on_one_backend
def test_structure_ignore_and_fixed_tolerances(backend):
    import tensorflow as tf
    from functions_support import failed, judged, normal, said

    def candidate(t, world):
        x = t["x"]
        return {"off": x + 1e-3, "none": None, "narrow": tf.cast(x, "float16"), "extra": x}

    names = ["off", "lost", "none", "narrow"]
    pair = Pair(normal(x=(8,)), lambda t: dict.fromkeys(names, t["x"]), candidate)
    assert failed(judged(pair, backend)) == [*names, "extra"]
    ignore = {"lost|none|narrow|extra": "on purpose"}
    result = judged(pair, backend, ignore, atol=2e-3)
    assert result.status == "pass"
    assert "on purpose" in said(result)
    assert failed(judged(pair, backend, ignore, atol=5e-4)) == ["off"]


@on_one_backend
def test_what_cannot_be_judged_is_an_error_that_names_the_cause(backend):
    from functions_support import judged, normal

    for pair, cause in [
        (same(normal(x=(2,)), lambda t: {}), "returned no tensors"),
        (same(normal(x=(0,)), dict), "nothing was compared"),
        (same(normal(x=(2,)), lambda t: t["x"]), "reference must return a dict"),
        (Pair(normal(x=(2,)), dict, lambda t, world: None), "candidate must return a dict"),
        (same(normal(x=(2,)), lambda t: {"y": {"x": t["x"]}}), "'y' can't be read"),
        (same(normal(x=(2,)), lambda t: {"y": t["x"] * np.nan}), "NaN in y"),
        (same({"x": "text"}, dict), r"tensors\['x'\] is not an array"),
        (same([np.ones(2)], dict), "must be a dict"),
    ]:
        with pytest.raises(CaseError, match=cause):
            judged(pair, backend)


@pytest.mark.on_backends("jax", "tensorflow")
def test_compiled_mode_compiles_and_keeps_the_order(backend):
    from functions_support import failed, judged, normal

    def candidate(t, world, calls=[]):  # noqa: B006
        calls.append(None)
        assert len(calls) <= 2, "traced once, and run once in float64"
        return {"z": 2 * t["x"], "a": 2 * t["x"]}

    pair = Pair(normal(x=(4,)), lambda t: {"z": t["x"], "a": t["x"]}, candidate)
    assert failed(judged(pair, backend, mode="compiled")) == ["z", "a"]


@on_one_backend
def test_a_candidate_that_runs_only_once_is_judged_but_not_timed(backend):
    from functions_support import judged, normal, said

    def candidate(t, world, once=["x"]):  # noqa: B006
        return {once.pop(): t["x"]}

    result = judged(Pair(normal(x=(4,)), dict, candidate), backend)
    assert (result.status, list(result.times)) == ("pass", ["reference"])
    assert "not timed" in said(result)
