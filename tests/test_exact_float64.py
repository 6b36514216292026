"""The second look with the code's own casts widened: what it finds, settles and leaves alone."""

import numpy as np
import pytest

from parity import Pair

pytestmark = pytest.mark.on_backends("torch", "jax")
on_torch = pytest.mark.on_backends("torch")


def run(backend, tensors, reference, candidate, **axes):
    from functions_support import judged

    pair = Pair(tensors, lambda t: {"y": reference(t)}, lambda t, world: {"y": candidate(t)})
    return judged(pair, backend, **axes)


def to(x, dtype):
    if hasattr(x, "astype"):
        return x.astype(dtype)
    import torch

    return x.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def in_bfloat16(t):
    return to(to(t["x"], "bfloat16") @ to(t["w"], "bfloat16"), t["x"].dtype)


def matrices():
    from functions_support import normal

    return normal(x=(8, 16), w=(16, 8))


def test_a_fault_under_the_rounding_of_the_codes_own_cast_fails(backend):
    from functions_support import said

    result = run(backend, matrices(), in_bfloat16, lambda t: in_bfloat16(t) * 1.0003)
    assert (result.status, result.tensors[0].norm) == ("fail", "float64"), str(result)
    assert "constant factor, 1.0003" in said(result)
    assert "it is a bug" in said(result)


def test_sides_that_cast_at_other_places_pass(backend):
    from functions_support import said

    def in_halves(t):
        x, w = t["x"], t["w"]
        return sum(in_bfloat16({"x": x[:, k : k + 8], "w": w[k : k + 8]}) for k in (0, 8))

    result = run(backend, matrices(), in_bfloat16, in_halves)
    assert result.status == "pass", str(result)
    assert "could not be widened" not in said(result)


def test_a_cast_that_only_the_candidate_makes_fails_and_is_no_bug(backend):
    from functions_support import said

    result = run(backend, matrices(), lambda t: t["x"] @ t["w"], in_bfloat16)
    assert result.status == "fail"
    assert "once the code's own casts give float64" in said(result)
    assert "a bug" not in said(result)


def cancelling(t, scale=1 / 16):
    return (to(to(scale * t["x"] + 1.5, "bfloat16"), t["x"].dtype) - 1.5) / scale


def test_what_rounding_left_unproven_is_settled_and_its_sensitivity_is_true(backend):
    from functions_support import said

    result = run(backend, matrices(), cancelling, cancelling)
    assert result.status == "pass", str(result)
    assert "judged in float64" in result.tensors[0].note
    assert "judged in float64" in said(result)
    tensors, slip = matrices(), 1.5 * result.sensitivity["outputs"]
    tensors["at"] = np.float32(tensors["x"] == tensors["x"].max())
    wrong = run(backend, tensors, cancelling, lambda t: cancelling(t) * (1 + slip * t["at"]))
    assert wrong.status == "fail", str(wrong)


@on_torch
def test_it_stays_inconclusive_where_the_result_is_rounding_or_the_sides_are_far_apart(backend):
    def wrong_in_float32_only(t):
        return cancelling(t, 1 / 32) * (1.25 if t["x"].itemsize == 4 else 1)

    def lost(t):
        return cancelling(t, 1 / 512)

    assert run(backend, matrices(), lost, lost).status == "inconclusive"
    apart = run(backend, matrices(), lambda t: cancelling(t, 1 / 32), wrong_in_float32_only)
    assert apart.status == "inconclusive", str(apart)


def centred_sums(t):
    narrow = to(t["x"], "bfloat16")
    return to((narrow - narrow.sum(0) / 7).sum(0), t["x"].dtype)


def test_a_true_zero_behind_the_codes_own_cast_passes_only_if_it_is_zero_on_both_sides(backend):
    from functions_support import normal

    tensors = normal(x=(7, 16))
    result = run(backend, tensors, centred_sums, centred_sums)
    assert (result.status, result.tensors[0].note) == ("pass", "truly zero"), str(result)
    wrong = run(backend, tensors, centred_sums, lambda t: centred_sums(t) + 1e-3 * t["x"][0])
    assert wrong.status == "fail", str(wrong)


def test_what_a_cast_takes_away_is_no_true_zero(backend):
    def residual(t):
        return t["x"] - to(to(t["x"], "bfloat16"), t["x"].dtype)

    result = run(backend, matrices(), residual, lambda t: 1.5 * residual(t))
    assert result.status != "pass", str(result)


@pytest.mark.on_backends("jax")
def test_a_compiled_run_is_not_settled_by_one_that_is_not(backend):
    assert (
        run(backend, matrices(), cancelling, cancelling, mode="compiled").status == "inconclusive"
    )


def test_a_constant_that_was_rounded_beforehand_is_no_bug(backend):
    """In exact float64 only one side's would be rounded, by the same amount under any nudge."""
    from functions_support import said

    from parity import frameworks

    table = np.linspace(1, 2, 8, dtype="float32")

    def rounded():
        return to(frameworks.load(backend).from_numpy(table), "bfloat16")

    def candidate(t, kept=[]):  # noqa: B006
        kept += [] if kept else [rounded()]
        x, w = t["x"], t["w"]
        halves = (in_bfloat16({"x": x[:, k : k + 8], "w": w[k : k + 8]}) for k in (0, 8))
        return sum(halves) * to(kept[0], x.dtype)

    result = run(
        backend, matrices(), lambda t: in_bfloat16(t) * to(rounded(), t["x"].dtype), candidate
    )
    assert result.status == "pass", str(result)
    assert "already rounded to" in said(result)


@on_torch
def test_an_epsilon_that_follows_the_dtype_is_no_bug(backend):
    import torch

    def norm(t, epsilon=None):
        x = (t["x"] / 100).float()
        return torch.nn.functional.rms_norm(x, (16,), eps=epsilon).to(t["x"].dtype)

    def candidate(t):
        return norm({"x": t["x"] * 1.00007}, torch.finfo(torch.float32).eps)

    result = run(backend, matrices(), norm, candidate, dtype="mixed_bfloat16")
    assert result.status == "pass", str(result)


@on_torch
def test_quantisation_that_one_side_writes_out_is_no_bug(backend):
    import torch

    def by_cast(t):
        return t["x"].float().bfloat16().to(t["x"].dtype)

    def by_arithmetic(t):
        mantissa, exponent = torch.frexp(t["x"])
        return torch.ldexp((mantissa * 256 + 0.1).round() / 256, exponent)

    def by_bits(t):
        return (t["x"].float().view(torch.int32) & -65536).view(torch.float32).to(t["x"].dtype)

    assert run(backend, matrices(), by_cast, by_arithmetic).status == "pass"
    result = run(backend, matrices(), by_cast, by_bits)
    assert result.status == "pass"
    assert "it reads the bits of a float" in " ".join(result.notes)


@on_torch
def test_draws_stay_the_same_and_a_refusal_cannot_be_swallowed(backend):
    import contextlib

    import torch

    from parity.core.errors import CaseError
    from parity.frameworks.torch import exact

    def draws():
        torch.manual_seed(0)
        return torch.randn(40), torch.rand_like(torch.ones(3)), torch.empty(20).normal_()

    with exact.scope():
        wide = draws()
    for ours, native in zip(wide, draws(), strict=True):
        assert ours.dtype == torch.float64
        assert torch.equal(ours, native.double())
    total = torch.zeros(3)
    with pytest.raises(CaseError, match="add_ writes float32"):  # noqa: SIM117
        with exact.scope(), contextlib.suppress(CaseError):
            total += wide[1]
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.needs("optax")
@pytest.mark.on_backends("jax")
def test_a_jax_model_with_a_part_in_bfloat16_is_judged_exactly(backend):
    import jax
    from functions_support import said
    from jax_model_support import DATA, data_parallel, first, mlp, run

    def loss(params, x, y, factor=1.0):
        hidden = to(to(x @ params["up"], "bfloat16"), x.dtype) * factor
        return ((jax.nn.tanh(hidden) @ params["down"] - y) ** 2).mean()

    step = data_parallel(loss=lambda *arguments: loss(*arguments, 1.0002))
    result = run(mlp(loss=loss, step=step), DATA, steps=1)
    assert first(result) in ("loss", "gradient")
    assert "it is a bug" in said(result)
    assert "could not be widened" not in said(result)


@on_torch
def test_forms_are_named_beside_a_part_in_bfloat16(backend):
    from functions_support import normal, said

    def gradient(t, rows=slice(None)):
        return in_bfloat16({"x": t["x"][rows].T, "w": t["u"][rows]})

    tensors = normal(x=(8, 5), u=(8, 3))
    result = run(backend, tensors, gradient, lambda t: gradient(t, slice(4)))
    assert "only part of the batch, block 1 of 2" in said(result)

    def one_row(t):
        y = in_bfloat16(t)
        y[2, 1] *= 1.01
        return y

    result = run(backend, normal(x=(4, 3, 16), w=(16, 12)), in_bfloat16, one_row)
    assert "Only 12 of its 144 entries are wrong, all in the row [2, 1]." in result.diagnosis
