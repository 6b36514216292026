import numpy as np
import pytest

from parity import Derivatives
from parity.core.errors import CaseError

on_one_backend = pytest.mark.on_backends("tensorflow")


def product(jvp_factor=1.0, vjp_factor=1.0, **fields):
    """x² w, with a planted error in the JVP, or in the VJP of w."""
    from functions_support import normal

    def jvp(t, v):
        return jvp_factor * 2 * t["x"] * t["w"] * v["x"] + t["x"] * t["x"] * v["w"]

    def vjp(t, u):
        return {"x": 2 * t["x"] * t["w"] * u, "w": vjp_factor * t["x"] * t["x"] * u}

    defaults = {"tensors": normal(x=(8, 16), w=(8, 16)), "jvp": jvp, "vjp": vjp}
    return Derivatives(lambda t: t["x"] * t["x"] * t["w"], **defaults | fields)


@pytest.mark.on_backends
def test_a_planted_error_fails_at_its_tensor_and_in_the_identity(backend):
    from functions_support import failed, judged, rows

    right = judged(product(), backend)
    assert (right.status, right.notes) == ("pass", [])
    assert list(rows(right)) == ["jvp", "vjp/x", "vjp/w", "identity"]
    assert rows(right)["jvp"].cosine == pytest.approx(1)
    assert min(right.times["reference"], right.times["candidate"]) > 0

    assert failed(judged(product(jvp_factor=1.01), backend)) == ["jvp", "identity"]
    wrong = judged(product(vjp_factor=1.01), backend)
    assert failed(wrong) == ["vjp/w", "identity"]
    assert rows(wrong)["vjp/w"].max_rel == pytest.approx(0.01, rel=1e-3)


@pytest.mark.on_backends
def test_the_example_passes(backend):
    from functions_support import judged

    for dtype in ("float32", "mixed_bfloat16"):
        assert (
            judged("examples/derivatives_swiglu.py:swiglu", backend, dtype=dtype).status == "pass"
        )


@pytest.mark.on_backends("jax", "tensorflow")
def test_compiled_mode(backend):
    from functions_support import failed, judged

    result = judged(product(vjp_factor=1.01), backend, mode="compiled")
    assert failed(result) == ["vjp/w", "identity"]


@on_one_backend
def test_either_derivative_may_be_left_out(backend):
    from functions_support import failed, judged, rows

    assert list(rows(judged(product(jvp=None), backend))) == ["vjp/x", "vjp/w"]
    assert list(rows(judged(product(vjp=None), backend))) == ["jvp"]
    forgetful = product(vjp=lambda t, u: {"x": 2 * t["x"] * t["w"] * u})
    assert failed(judged(forgetful, backend)) == ["vjp/w"]


@on_one_backend
def test_whole_numbers_are_held_fixed_unless_wrt_names_them(backend):
    from functions_support import failed, judged, normal, said

    tensors = normal(x=(8,)) | {"w": np.ones(8)}
    result = judged(product(vjp_factor=2, tensors=tensors), backend)
    assert result.status == "pass"
    assert "Not differentiated by w" in said(result)
    named = product(vjp_factor=2, tensors=tensors, wrt=["x", "w"])
    assert failed(judged(named, backend)) == ["vjp/w", "identity"]


@on_one_backend
def test_several_outputs_fixed_tolerances_and_ignore(backend):
    from functions_support import failed, judged, normal

    subject = Derivatives(
        lambda t: {"twice": 2 * t["x"], "square": t["x"] * t["x"], "sign": t["x"] > 0},
        normal(x=(8,)),
        jvp=lambda t, v: {"twice": 2.001 * v["x"], "square": 2 * t["x"] * v["x"]},
        vjp=lambda t, u: {"x": 2 * u["twice"] + 2 * t["x"] * u["square"]},
    )
    assert failed(judged(subject, backend)) == ["jvp/twice", "identity"]
    assert judged(subject, backend, rtol=1e-3).status == "pass"
    assert judged(subject, backend, {"twice": "on purpose"}).status == "pass"


@on_one_backend
def test_what_cannot_be_judged_is_an_error_that_names_the_cause(backend):
    from functions_support import judged

    for subject, cause in [
        (product(jvp=None, vjp=None), "needs jvp=, vjp= or both"),
        (product(tensors={"x": np.ones(2), "w": np.ones(2)}), "nothing to differentiate by"),
        (product(wrt=["y"]), "wrt= names 'y'"),
        (product(vjp=lambda t, u: (u, u)), "vjp must return a dict"),
        (product(jvp=lambda t, v: (v, v)), "jvp must return a tensor or a dict"),
    ]:
        with pytest.raises(CaseError, match=cause):
            judged(subject, backend)


@pytest.mark.on_backends("torch")
def test_one_token_s_query_and_key_gradients_are_true_zeros(backend):
    from functions_support import judged, rows

    result = judged("cases/derivatives.py:block", backend, example=0)
    assert result.status == "pass"
    assert [name for name, row in rows(result).items() if row.note == "truly zero"] == [
        "vjp/wq",
        "vjp/wk",
    ]
