"""Random rounding on torch: of each operation's results, in backward passes and optimizers too."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from parity.frameworks import Function, Tensors
from parity.frameworks.rounding import last_bit_moves, of_log_sum
from parity.frameworks.torch.dispatch_private import AfterEachOperation

_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}
_ONLY_MOVE_VALUES = """
    abs amax amin cat clamp clamp_max clamp_min clone constant_pad_nd copy embedding fill flip full
    full_like gather index index_copy index_put index_select masked_fill masked_select max
    max_pool2d_with_indices maximum min minimum neg normal rand rand_like randn randn_like relu
    repeat roll scalar_tensor scatter select_backward select_scatter slice_backward slice_scatter
    sort stack threshold_backward topk tril triu uniform where
"""
_EXACT = frozenset(_ONLY_MOVE_VALUES.split())
_PART = 1 << 16


def rounded(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    if tensor.dtype not in _BITS:
        return tensor
    bits = tensor.view(_BITS[tensor.dtype])
    moves = _moves(tensor, seed).to(bits.dtype)
    moves *= tensor.frac().abs_().sign_().to(bits.dtype)  # comparing takes several times as long
    return moves.add_(bits).view(tensor.dtype)


def in_a_graph(tensor: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    """Rounded, with the gradient of the tensor itself. A seed of 0 changes nothing."""
    if not seed or tensor.dtype not in _BITS:
        return tensor
    value = tensor.detach()
    return tensor + (rounded(value, int(seed)) - value).nan_to_num(0.0)


def scope(seed: int) -> AbstractContextManager[object]:
    def round_in_place(name: str, arguments: Sequence[object], result: torch.Tensor) -> None:
        source = arguments[0] if arguments else None
        widens = name == "to_copy" and getattr(source, "itemsize", 8) <= result.itemsize
        if result.dtype not in _BITS or name in _EXACT or "empty" in name or widens:
            return
        if name in ("log_softmax", "logsumexp") and isinstance(source, torch.Tensor):
            terms = source.shape[arguments[1]] if name == "log_softmax" and source.ndim else 1
            result += _moves(result, seed + 1) * of_log_sum(torch.finfo(result.dtype).eps, terms)
        for part in _parts(result):
            part.copy_(rounded(part, seed))

    return AfterEachOperation(round_in_place) if seed else contextlib.nullcontext()


def function(plain: Function) -> Callable[[Tensors, int], Tensors]:
    def run(tensors: Tensors, seed: int) -> Tensors:
        with scope(seed):
            return plain(tensors)

    return run


def _parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Views that are small enough for their temporary values to stay in the cache."""
    if tensor.numel() <= _PART or not tensor.is_cpu:
        return [tensor]
    in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return in_memory_order.view(-1).split(_PART) if in_memory_order.is_contiguous() else [tensor]


def _moves(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    return last_bit_moves(tensor.abs().view(_BITS[tensor.dtype]).int(), seed)
