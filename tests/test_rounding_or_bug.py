"""Small entries, rounding inside the reference, and gaps under the limit, on every framework."""

import numpy as np
import pytest

from parity import Pair

pytestmark = pytest.mark.on_backends
on_torch = pytest.mark.on_backends("torch")


def run(backend, tensors, reference, candidate, **axes):
    from functions_support import judged

    pair = Pair(tensors, lambda t: {"y": reference(t)}, lambda t, world: {"y": candidate(t)})
    return judged(pair, backend, **axes)


def ops_of(backend):
    import importlib

    name = {"jax": "jax.numpy", "tensorflow": "tensorflow.math", "torch": "torch"}[backend]
    return importlib.import_module(name)


@on_torch
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("mask", [-1e4, -1e9, "finfo.min"])
def test_a_mask_hides_nothing_beside_it(backend, mask, dtype):
    import torch
    from functions_support import normal, said

    def masked(z):
        fill = torch.finfo(z.dtype).min if mask == "finfo.min" else mask
        return z.masked_fill(torch.ones(16, 16).triu(-4) > 0, fill)

    def judge(factor):
        def candidate(t):
            return masked(factor * (t["h"][:, :8] @ t["w"][:8] + t["h"][:, 8:] @ t["w"][8:]))

        tensors = normal(h=(16, 24), w=(24, 16))
        return run(backend, tensors, lambda t: masked(t["h"] @ t["w"]), candidate, dtype=dtype)

    right, wrong = judge(1), judge(1.001)
    assert right.status == "pass", str(right)
    assert dtype != "float32" or right.sensitivity["outputs"] < 1e-4
    assert "constant factor, 1.001" in said(wrong), str(wrong)


@on_torch
def test_a_small_row_is_judged_at_its_own_scale(backend):
    import torch
    from functions_support import normal

    tensors = normal(g=(32, 16), w=(16, 16))
    tensors["g"][5] *= 5e-7
    for factor, status in ((1.0, "pass"), (1.001, "fail")):

        def candidate(t, factor=factor):
            return (
                t["g"].flip(1)
                @ t["w"].flip(0)
                * torch.where(torch.arange(32) == 5, factor, 1)[:, None]
            )

        assert run(backend, tensors, lambda t: t["g"] @ t["w"], candidate).status == status


@on_torch
def test_small_entries_that_differ_only_by_rounding_are_cleared_in_float64(backend):
    from functions_support import normal

    tensors = normal(x=(8, 16))
    tensors["x"][3] -= 16
    result = run(
        backend, tensors, lambda t: t["x"].sigmoid(), lambda t: (1 + (t["x"] / 2).tanh()) / 2
    )
    assert result.status == "pass", str(result)
    assert result.tensors[0].note == "its smallest entries differ, by rounding only"


def test_a_cancellation_that_no_nudge_moves_is_in_the_floor(backend):
    """Only whole numbers come in, and with a float32 constant there is no twin to show it."""
    from functions_support import said

    from parity import frameworks

    ops = ops_of(backend)

    def variance(t, order):
        x = frameworks.load(backend).from_numpy(np.float32(100 + np.sin(np.arange(64)))[::order])
        mean = getattr(ops, "reduce_mean", None) or ops.mean
        return mean(x * x) - mean(x) ** 2

    tensors = {"ids": np.arange(2)}
    result = run(backend, tensors, lambda t: variance(t, 1), lambda t: variance(t, -1) + 5e-4)
    assert result.status == "pass", str(result)
    assert 1e-3 < result.sensitivity["outputs"] < 0.1
    assert "could not be rounded" not in said(result)


def test_random_rounding_leaves_equal_values_equal_and_whole_numbers_whole(backend):
    from parity import frameworks

    def function(t):
        return {"zero": t["x"] * 1.1 - 1.1 * t["x"], "whole": t["n"] * 3, "moved": t["x"] * 1.1}

    framework, x = frameworks.load(backend), np.linspace(0.01, 0.9, 200, dtype="float32")
    tensors = {"x": framework.from_numpy(x), "n": framework.from_numpy(np.float32([1, -1e9]))}
    found = frameworks.randomly_rounded(backend, function)(tensors, 7)
    zero, whole, moved = (frameworks.whole(found[name]) for name in ("zero", "whole", "moved"))
    assert not zero.any()
    assert list(whole) == [3, -3e9]
    assert set(moved.view("int32") - (x * np.float32(1.1)).view("int32")) == {-1, 0, 1}


@on_torch
@pytest.mark.parametrize(
    ("lead", "statuses"), [(18, {"pass", "inconclusive"}), (26, {"inconclusive"})]
)
def test_a_confident_loss_is_no_false_alarm_and_keeps_its_twin(backend, lead, statuses):
    import torch
    from functions_support import normal, said

    tensors = normal(z=(16, 2048))
    tensors["z"][:, 0] += lead

    def candidate(t):
        z = t["z"] - t["z"].amax(1, True)
        return (sum(part.exp().sum(1) for part in z.chunk(2, 1)).log() - z[:, 0]).mean()

    result = run(backend, tensors, lambda t: -torch.log_softmax(t["z"], 1)[:, 0].mean(), candidate)
    assert result.status in statuses, str(result)
    assert "twin" not in said(result)
    assert result.status == "pass" or "try milder inputs" in result.message


@on_torch
@pytest.mark.parametrize(("dtype", "wrong"), [("float32", 3e-6), ("mixed_bfloat16", 1e-3)])
def test_a_wrong_epsilon_under_the_limit_fails_in_float64(backend, dtype, wrong):
    from functions_support import normal, said

    def norm(x, epsilon):
        return x * (x.square().mean(-1, True) + epsilon).rsqrt()

    tensors = normal(x=(16, 32))
    result = run(
        backend, tensors, lambda t: norm(t["x"], 2e-6), lambda t: norm(t["x"], wrong), dtype=dtype
    )
    assert (result.status, result.tensors[0].norm) == ("fail", "float64"), str(result)
    assert "The gap survives in float64" in said(result)


@on_torch
@pytest.mark.parametrize("reduce", [False, True])
def test_a_cast_that_stays_in_float64_is_no_bug(backend, reduce):
    from functions_support import normal, said

    def product(t, narrow):
        y = (t["x"].bfloat16() @ t["w"].bfloat16()).to(t["x"].dtype) if narrow else t["x"] @ t["w"]
        return y.square().mean() if reduce else y

    sides = (normal(x=(8, 16), w=(16, 8)), lambda t: product(t, False), lambda t: product(t, True))
    assert run(backend, *sides, dtype="mixed_bfloat16").status == "pass"
    result = run(backend, *sides)
    assert result.status == "fail"
    assert "look for a cast to a narrower type" in said(result)
    assert "a bug" not in said(result)


@on_torch
def test_a_gradient_from_the_last_micro_batch_alone_is_named(backend):
    from functions_support import normal, said

    tensors = normal(x=(8, 5), u=(8, 3))
    result = run(backend, tensors, lambda t: t["x"].T @ t["u"], lambda t: t["x"][6:].T @ t["u"][6:])
    assert "only part of the batch, block 4 of 4" in said(result)


@on_torch
def test_the_same_maths_in_the_same_types_may_round_a_few_times_worse(backend):
    import torch
    from functions_support import normal, said

    def by_halves(z):
        return z[:, 0] - torch.stack([each.logsumexp(-1) for each in z.chunk(2, -1)]).logsumexp(0)

    def judge(candidate):
        tensors = {"z": normal(z=(16, 8))["z"] + 30 + 8 * (np.arange(8) == 0)}
        return run(backend, tensors, lambda t: t["z"].log_softmax(-1)[:, 0], candidate)

    right = judge(lambda t: by_halves(t["z"]))
    assert (right.status, right.checks["precision"]) == ("pass", "pass"), str(right)
    assert [each.name for each in right.waivers] == ["rounds worse"]
    wrong = judge(lambda t: by_halves(t["z"]) + 2e-6)
    assert wrong.ratios["outputs"] < 32
    assert "a bug, not rounding" in said(wrong), str(wrong)
    narrow = judge(lambda t: by_halves(t["z"].half()).to(t["z"].dtype))
    assert (narrow.status, narrow.checks["precision"]) == ("fail", "fail"), str(narrow)
