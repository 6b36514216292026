"""The stand-ins for flash_attn, against its formulas written out one position at a time."""

import pytest

pytestmark = [pytest.mark.needs("torch"), pytest.mark.on_backends("torch")]


def by_hand(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), **others):
    """For one sequence, of [position, head, feature]."""
    import torch

    out, (left, right) = torch.zeros_like(q), window_size
    for row in range(len(q)):
        own = row + len(k) - len(q)
        seen = [at for at in range(len(k)) if not (causal and at > own)]
        seen = [at for at in seen if not (0 <= left < own - at or 0 <= right < at - own)]
        for head in range(q.shape[1]) if seen else ():
            shared = head // (q.shape[1] // k.shape[1])
            scores = k[seen, shared] @ q[row, head] * (softmax_scale or q.shape[-1] ** -0.5)
            if cap := others.get("softcap"):
                scores = cap * torch.tanh(scores / cap)
            if "alibi_slopes" in others:
                scores = scores - others["alibi_slopes"][head] * (torch.tensor(seen) - own).abs()
            out[row, head] = scores.softmax(0) @ v[seen, shared]
    return out


def drawn(*shapes):
    import torch

    torch.manual_seed(0)
    return [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]


def assert_same(found, wanted, inputs):
    import torch

    weights = torch.randn_like(wanted)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, weights, retain_graph=True) for each in (found, wanted))
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "window_size": (1, 3), "softmax_scale": 0.7},
        {"window_size": (0, 2)},
        {"causal": True, "softcap": 0.5},
        {"alibi_slopes": [0.5, 0.25, 0.125, 1.0]},
    ],
    ids=str,
)
def test_attention(options):
    import torch

    from parity.subjects.script.probe.torch.stand_in.flash import attention

    options = {k: torch.tensor(v) if isinstance(v, list) else v for k, v in options.items()}
    for queries, keys in [(5, 5), (2, 5), (5, 2)]:
        q, kv = inputs = drawn((2, queries, 4, 8), (2, keys, 2, 2, 8))
        wanted = torch.stack([by_hand(q[at], *kv[at].unbind(1), **options) for at in range(2)])
        assert_same(attention.flash_attn_kvpacked_func(q, kv, **options), wanted, inputs)
    q, kv = inputs = drawn((9, 4, 8), (10, 2, 2, 8))
    pairs = zip(q.split([4, 0, 2, 3]), kv.split([4, 1, 4, 1]), strict=True)
    wanted = torch.cat([by_hand(a, *b.unbind(1), **options) for a, b in pairs])
    starts = torch.tensor([[0, 4, 4, 6, 9], [0, 4, 5, 9, 10]], dtype=torch.int32)
    found = attention.flash_attn_varlen_kvpacked_func(q, kv, *starts, 4, 4, **options)
    assert_same(found, wanted, inputs)


def test_padding_packed_forms_and_log_sums():
    import torch

    from parity.subjects.script.probe.torch.stand_in.flash import attention, padding

    (qkv,) = inputs = drawn((2, 4, 3, 2, 8))
    mask = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1]])
    rows, indices, starts, longest, _ = padding.unpad_input(qkv, mask)
    out, sums, _ = attention.flash_attn_varlen_qkvpacked_func(
        rows, starts, longest, return_attn_probs=True
    )
    wanted = torch.zeros(2, 4, 2, 8, dtype=qkv.dtype)
    wanted[0, 1:3], wanted[1] = by_hand(*qkv[0, 1:3].unbind(1)), by_hand(*qkv[1].unbind(1))
    assert_same(padding.pad_input(out, indices, 2, 4), wanted, inputs)
    assert_same(attention.flash_attn_qkvpacked_func(qkv)[1], wanted[1], inputs)
    scores = torch.einsum("qhd,khd->hqk", qkv[1, :, 0], qkv[1, :, 1]) / 8**0.5
    torch.testing.assert_close(sums[:, 2:], scores.logsumexp(-1))
    assert attention.flash_attn_qkvpacked_func(qkv.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved):
    import torch

    from parity.subjects.script.probe.torch.stand_in.flash.rotary import apply_rotary_emb

    x, angles = drawn((2, 3, 2, 6), (8, 2))
    offsets, wanted = torch.tensor([1, 4]), x.clone()
    for pair, (a, b) in enumerate([(0, 1), (2, 3)] if interleaved else [(0, 2), (1, 3)]):
        angle = angles[offsets[:, None] + torch.arange(3), pair, None]
        turned = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angle)
        wanted[..., a], wanted[..., b] = turned.real, turned.imag
    given = (angles.cos(), angles.sin(), interleaved, False, offsets)
    assert_same(apply_rotary_emb(x, *given), wanted, [x])
    packed = apply_rotary_emb(x.flatten(0, 1), *given, torch.tensor([0, 3, 6]), 3)
    assert_same(packed, wanted.flatten(0, 1), [x])


def test_norms():
    import torch
    import torch.nn.functional as F

    from parity.subjects.script.probe.torch.stand_in.flash import norms

    x, residual, weight, bias = inputs = drawn((2, 3, 8), (2, 3, 8), (8,), (8,))
    found, total = norms.layer_norm_fn(x, weight, bias, residual, eps=0.1, prenorm=True)
    assert_same(found, F.layer_norm(x + residual, [8], weight, bias, 0.1), inputs)
    assert torch.equal(total, x + residual)
    found = norms.rms_norm_fn(x, weight, None, zero_centered_weight=True)
    assert_same(found, F.rms_norm(x, [8], weight + 1, 1e-6), [x, weight])
    found = norms.rms_norm_fn(
        x.bfloat16(), weight.float(), None, prenorm=True, residual_in_fp32=True
    )
    assert [each.dtype for each in found] == [torch.bfloat16, torch.float32]
