"""`flash_attn.ops.triton.layer_norm`: dropout, a residual sum and a norm in one call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parity.subjects.script.probe.torch.stand_in.machine import NeedsGPUError, widened

__all__ = ["layer_norm_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    if return_dropout_mask or out is not None or residual_out is not None:
        raise NeedsGPUError("flash_attn's layer_norm_fn with a dropout mask or buffers to fill")
    total = F.dropout(
        widened(x) if rowscale is None else widened(x) * rowscale[..., None], dropout_p
    )
    total = total if x1 is None else total + F.dropout(widened(x1), dropout_p)
    total = total if residual is None else total + residual
    centred = total if is_rms_norm else total - total.mean(-1, keepdim=True)
    normal = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    results = []
    for factor, shift in ((weight, bias), (weight1, bias1)):
        if factor is not None:
            y = normal * (widened(factor) + 1 if zero_centered_weight else factor)
            results.append((y if shift is None else y + shift).to(out_dtype or x.dtype))
    if prenorm:
        kept = residual if residual is not None else total if residual_in_fp32 else x
        results.append(total.to(kept.dtype))
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(*args, **kwargs | {"is_rms_norm": True})
