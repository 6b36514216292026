"""Operations that treat each entry alone, with broadcasting."""

from typing import Any

import torch

from tensor_parallel_keras.runtimes.torch.call import Call, Rule, follow_broadcast, leader
from tensor_parallel_keras.runtimes.torch.moves import (
    needs_gradient,
    overwrite,
    pack,
    shards_of,
    whole,
)
from tensor_parallel_keras.runtimes.torch.tensor import SplitTensor, restore

_FUNCTIONS = """
    abs absolute acos acosh add addcdiv addcmul arccos arcsin arctan arctan2 asin asinh atan atan2
    atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min clip
    clone contiguous copy copysign cos cosh data detach div divide elu empty_like eq erf erfc erfinv
    exp exp2 expm1 fill floor floor_divide fmod full_like ge gelu greater greater_equal gt
    hardshrink hardsigmoid hardswish hardtanh hypot int isfinite isinf isnan le leaky_relu lerp less
    less_equal log log10 log1p log2 log_sigmoid logaddexp logical_and logical_not logical_or
    logical_xor long lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg negative
    not_equal ones_like pow reciprocal relu relu6 remainder round rsqrt rsub selu sigmoid sign silu
    sin sinh softplus softshrink softsign sqrt square sub subtract tan tanh tanhshrink threshold
    true_divide trunc zero zeros_like
""".split()  # noqa: SIM905
_BINARY_OPERATORS = "add and div floordiv mod mul or pow sub truediv xor".split()  # noqa: SIM905
_OTHER_OPERATORS = "abs eq ge gt invert le lt ne neg".split()  # noqa: SIM905


def _elementwise(call: Call) -> Any:
    tensors = call.tensors
    if call.target is not None:
        return _in_place(call, tensors)
    ndim = max(tensor.ndim for tensor in tensors)

    def spans_result(split: SplitTensor) -> bool:
        back = split.cut.axis - split.ndim
        return split.shape[back] != 1 or all(t.ndim < -back or t.shape[back] == 1 for t in tensors)

    lead = leader([t for t in tensors if isinstance(t, SplitTensor) and spans_result(t)])
    if lead is None:
        return NotImplemented
    cut = lead.cut.on(lead.cut.axis + ndim - lead.ndim)
    results = call.on_ranks(cut, [follow_broadcast(tensor, cut, ndim) for tensor in tensors])
    return pack(results, cut, lead.is_weight and results[0].shape == lead.shards[0].shape)


def _in_place(call: Call, tensors: list[torch.Tensor]) -> Any:
    target = call.target
    if not isinstance(target, SplitTensor):
        return NotImplemented
    if call.name == "detach_":
        return call.run()
    parts = [follow_broadcast(tensor, target.cut, target.ndim) for tensor in tensors]
    if needs_gradient(*tensors):
        parts[0] = [shard.clone() for shard in parts[0]]
        overwrite(target, pack(call.on_ranks(target.cut, parts), target.cut))
    else:
        call.on_ranks(target.cut, parts)
    return target


def _where(call: Call) -> Any:
    return _elementwise(call) if len(call.args) + len(call.kwargs) == 3 else NotImplemented


def _to(call: Call) -> Any:
    x, *others = call.tensors
    if others:
        return NotImplemented
    probe = x.shards[0].new_empty(0)
    if "memory_format" not in call.kwargs:
        moved = call.on(probe)
        if moved is probe:
            return x  # Keras converts all the time, and hangs masks on the very object
        if moved.device != probe.device:
            return NotImplemented
    return _elementwise(call)


def _new_empty(call: Call) -> Any:
    """How autograd starts a copy of a gradient."""
    x, shape = call.args[:2]
    if tuple(shape) != x.shape:
        return NotImplemented
    return pack([shard.new_empty(shard.shape) for shard in x.shards], x.cut)


def _dropout(call: Call) -> Any:
    """Every rank draws the whole mask, which is the one that a single device draws."""
    x = call.args[0]
    if call.target is not None:
        return NotImplemented
    if not call.argument(2, "training", True):
        return x
    order = x.cut.memory_order(x.shards[0])
    scaled_mask = call.on(restore(x.shards[0].new_ones([x.shape[axis] for axis in order]), order))
    return _elementwise(Call("mul", torch.mul, (x, scaled_mask), {}))


def _foreach(call: Call) -> Any:
    """An optimizer's operation on lists of tensors, as one call on the lists of their shards."""
    if needs_gradient(*call.tensors) or call.kwargs.keys() - {"alpha", "value"}:
        return NotImplemented
    args: list[Any] = [arg if isinstance(arg, list | tuple) else whole(arg) for arg in call.args]
    lists = [i for i, arg in enumerate(args) if isinstance(arg, list | tuple)]
    rows = list(zip(*(args[i] for i in lists), strict=True))
    if any(isinstance(x, torch.Tensor) and x.shape != row[0].shape for row in rows for x in row):
        return NotImplemented

    cuts = [row[0].cut if isinstance(row[0], SplitTensor) else None for row in rows]
    for i in lists:
        entries, args[i] = args[i], []
        for x, cut in zip(entries, cuts, strict=True):
            if cut is None:
                args[i].append(whole(x))
            elif isinstance(x, torch.Tensor):
                args[i] += shards_of(x, cut)
            else:
                args[i] += [x] * len(cut.mesh.ranks)
    results = call.func(*args, **call.kwargs)
    if call.target is not None:
        return call.target
    left = iter(results)
    return tuple(pack([next(left) for _ in c.mesh.ranks], c) if c else next(left) for c in cuts)


RULES: dict[str, Rule] = {
    **{name + end: _elementwise for name in _FUNCTIONS for end in ("", "_")},
    **{f"_foreach_{name}{end}": _foreach for name in _FUNCTIONS for end in ("", "_")},
    **{f"__{side}{name}__": _elementwise for name in _BINARY_OPERATORS for side in ("", "r", "i")},
    **{f"__{name}__": _elementwise for name in _OTHER_OPERATORS},
    "_threshold": _elementwise,
    "dropout": _dropout,
    "new_empty_strided": _new_empty,
    **dict.fromkeys(["bfloat16", "bool", "cpu", "cuda", "double", "float", "half", "to"], _to),
    "where": _where,
}
