"""`flash_attn.layers.rotary`."""

import torch
from torch import Tensor

from parity.subjects.script.probe.torch.stand_in.machine import widened

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`x` is [batch, position, head, feature], or has no batch if `cu_seqlens` is given."""
    offsets = torch.as_tensor(seqlen_offsets, device=x.device).view(-1)
    if cu_seqlens is None:
        positions = torch.arange(x.shape[1], device=x.device) + offsets[:, None]
    else:
        shifts = (offsets - cu_seqlens[:-1]).repeat_interleave(cu_seqlens.diff())
        positions = torch.arange(len(x), device=x.device) + shifts
    cos, sin = (widened(each)[positions].unsqueeze(-2) for each in (cos, sin))
    width, axis = 2 * cos.shape[-1], -1 if interleaved else -2
    pairs = widened(x[..., :width]).unflatten(-1, (-1, 2) if interleaved else (2, -1))
    first, second = pairs.unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    out = torch.cat([turned.flatten(-2).to(x.dtype), x[..., width:]], -1)
    if not inplace:
        return out
    x.data.copy_(out.detach())  # as its kernel does, unseen by autograd
    return out


apply_rotary_emb_func = apply_rotary_emb
