"""`flash_attn`'s attention. Tensors are [batch, position, head, feature].

Like its kernels, this computes in float32 at least. Unlike them, it takes any float type.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parity.subjects.script.probe.torch.stand_in.machine import NeedsGPUError, widened

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    lengths = [torch.full([1], each.shape[1], device=q.device) for each in (q, k)]
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, log_sums = _attend(q, k, v, lengths, *options, return_attn_probs)
    return (out, log_sums, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """The sequences lie end to end. They are padded, so that dropout is called once."""
    if block_table is not None:
        raise NeedsGPUError("flash_attn's paged cache")
    lengths = [cu_seqlens_q.diff(), cu_seqlens_k.diff()]
    if lengths[0].max() > max_seqlen_q or lengths[1].max() > max_seqlen_k:
        raise ValueError("a sequence is longer than max_seqlen, and flash_attn would cut it short")
    rows = [_padded(q, cu_seqlens_q), _padded(k, cu_seqlens_k), _padded(v, cu_seqlens_k)]
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, log_sums = _attend(rows[0], rows[1], rows[2], lengths, *options, return_attn_probs)
    is_real = torch.arange(out.shape[1], device=q.device) < lengths[0][:, None]
    beyond = (int(cu_seqlens_q[0]), len(q) - int(cu_seqlens_q[-1]))
    out = F.pad(out[is_real], (0, 0, 0, 0, *beyond))
    if log_sums is None:
        return out
    return out, F.pad(log_sums.transpose(0, 1)[:, is_real], beyond), None


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*qkv.unbind(2), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> None:
    """It is for generation, and is often imported with the rest."""
    raise NeedsGPUError("flash_attn.flash_attn_with_kvcache")


def _padded(packed: Tensor, starts: Tensor) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(packed.tensor_split(starts.tolist())[1:-1], True)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: list[Tensor],
    rate: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    wants_sums: bool,
) -> tuple[Tensor, Tensor | None]:
    """The last query is aligned with the last key. A query that sees no key gives zeros."""
    if q.shape[2] % k.shape[2]:
        raise ValueError("the number of key heads must divide the number of query heads")
    dtype, groups = q.dtype, q.shape[2] // k.shape[2]
    queries, keys = (each.view(-1, 1, 1, 1) for each in lengths)
    rows, columns = (torch.arange(each.shape[1], device=q.device) for each in (q, k))
    ahead = columns - rows[:, None] - (keys - queries)
    left, right = window[0], 0 if causal else window[1]
    sees = (columns < keys) & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    is_blind = ~sees.any(-1, keepdim=True)
    q, k, v = (widened(each).transpose(1, 2) for each in (q, k, v))
    k, v = (each.repeat_interleave(groups, 1) for each in (k, v))
    bias = q.new_zeros(sees.shape).masked_fill(~(sees | is_blind), -math.inf)
    if slopes is not None:
        bias = bias - slopes[..., None, None].to(q.dtype) * ahead.abs()
    scale, log_sums = q.shape[-1] ** -0.5 if scale is None else scale, None
    with torch.autocast("cpu", enabled=False):
        if softcap > 0 or wants_sums:
            scores = q @ k.mT * scale
            scores = bias + (softcap * (scores / softcap).tanh() if softcap > 0 else scores)
            out = F.dropout(scores.softmax(-1), rate) @ v
            if wants_sums:  # no gradient goes back through flash_attn's either
                log_sums = scores.detach().logsumexp(-1).masked_fill(is_blind[..., 0], math.inf)
        else:
            out = F.scaled_dot_product_attention(q, k, v, bias, rate, scale=scale)
    return out.masked_fill(is_blind, 0).transpose(1, 2).contiguous().to(dtype), log_sums
