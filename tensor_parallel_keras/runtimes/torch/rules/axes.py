"""Operations along some axes. They run on shards if the split axis is not among those."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch

from tensor_parallel_keras.runtimes.torch.call import Call, Rule, follow, leader, pack_results
from tensor_parallel_keras.runtimes.torch.moves import copies, pack, shards_of, total, whole
from tensor_parallel_keras.runtimes.torch.tensor import Cut, SplitTensor

_TAKE_EMPTY_SHARDS = frozenset({"chunk", "mean", "narrow", "split", "sum", "tensor_split"})


def _axes(given: Any, ndim: int) -> set[int]:
    """As torch reads a `dim`: none at all means every axis."""
    if isinstance(given, list | tuple) and given:
        return {int(axis) % ndim for axis in given}
    if given is None or isinstance(given, list | tuple | bool):
        return set(range(ndim))
    return {int(given) % ndim}


def _on_shards(call: Call) -> list[Any]:
    x, *others = call.tensors
    return call.on_ranks(x.cut, [shards_of(x, x.cut), *(copies(t, x.cut.mesh) for t in others)])


def _along(find_axes: Callable[[Call, int], Iterable[int]]) -> Rule:
    def rule(call: Call) -> Any:
        x = call.args[0]
        if not isinstance(x, SplitTensor) or x.cut.axis in find_axes(call, x.ndim):
            return NotImplemented
        if not all(x.cut.sizes) and call.name not in _TAKE_EMPTY_SHARDS:
            return NotImplemented
        return pack_results(_on_shards(call), x.cut, x.is_weight)

    return rule


def _along_argument(position: int, name: str = "dim", default: int | None = None) -> Rule:
    return _along(lambda call, ndim: _axes(call.argument(position, name, default), ndim))


def _along_last(count: Callable[[Call], int]) -> Rule:
    return _along(lambda call, ndim: range(ndim - count(call), ndim))


def _pool(rank: int) -> Rule:
    return _along_last(lambda call: rank)


def _pad(call: Call) -> Any:
    def padded(call: Call, ndim: int) -> list[int]:
        return [ndim - 1 - i // 2 for i, width in enumerate(call.argument(1, "pad")) if width]

    return _along(padded)(call)


def _join(call: Call) -> Any:
    tensors, lead = call.args[0], leader(call.args[0])
    if lead is None or any(t.ndim != lead.ndim for t in tensors):
        return NotImplemented
    stacks, cut = call.name == "stack", lead.cut
    axis = call.argument(1, "dim", call.kwargs.get("axis", 0)) % (lead.ndim + stacks)
    if (axis == cut.axis and not stacks) or len({t.shape[cut.axis] for t in tensors}) > 1:
        return NotImplemented
    results = call.on_ranks(cut, [follow(tensor, cut, cut.axis) for tensor in tensors])
    return pack(results, cut.on(cut.axis + (stacks and axis <= cut.axis)))


def _reduce(call: Call) -> Any:
    x, *others = call.tensors
    is_norm = "norm" in call.name
    if others or (is_norm and call.argument(1, "ord", call.kwargs.get("p")) not in (None, 2)):
        return NotImplemented
    axes = _axes(call.argument(2 if is_norm else 1, "dim", call.kwargs.get("axis")), x.ndim)
    if x.cut.axis in axes:
        return _reduce_across_ranks(call, x, sorted(axes))
    if not all(x.cut.sizes) and call.name not in _TAKE_EMPTY_SHARDS:
        return NotImplemented
    results = _on_shards(call)
    dropped = sum(axis < x.cut.axis for axis in axes) if results[0].ndim < x.ndim else 0
    return pack(results, x.cut.on(x.cut.axis - dropped))


def _reduce_across_ranks(call: Call, x: SplitTensor, axes: list[int]) -> Any:
    """Each rank reduces its shard first, so clipping and regularisers gather no weight."""
    mesh = x.cut.mesh
    if call.name in ("sum", "mean") and x.dtype.is_floating_point and "dtype" not in call.kwargs:
        wide = torch.promote_types(x.dtype, torch.float32)  # as torch accumulates
        terms = [shard.sum(axes, keepdim=True, dtype=wide) for shard in shards_of(x, x.cut)]
        result = total(terms, x.cut)
        if call.name == "mean":
            result = result / prod(x.shape[axis] for axis in axes)
        return call.on(result.to(x.dtype))  # drops the axes of length 1, if the call does
    if call.name in ("all", "any"):
        firsts = [getattr(shard, call.name)(axes, keepdim=True) for shard in x.shards]
    elif "norm" in call.name and call.argument(1, "ord") is None:
        shards = shards_of(x, x.cut)
        firsts = [torch.linalg.vector_norm(shard, dim=axes, keepdim=True) for shard in shards]
    else:
        return NotImplemented
    return call.on(whole(pack(firsts, Cut(mesh, x.cut.axis, (1,) * mesh.size))))


RULES: dict[str, Rule] = {
    **dict.fromkeys(["cumprod", "cumsum", "log_softmax", "narrow", "softmax"], _along_argument(1)),
    **dict.fromkeys(["chunk", "split", "tensor_split"], _along_argument(2, default=0)),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack"], _join),
    **dict.fromkeys(
        ["layer_norm", "rms_norm"],
        _along_last(lambda call: len(call.argument(1, "normalized_shape"))),
    ),
    **dict.fromkeys(
        ["all", "amax", "amin", "any", "logsumexp", "mean", "std", "sum", "var"], _reduce
    ),
    **dict.fromkeys(["linalg_norm", "linalg_vector_norm"], _reduce),
    **{f"{kind}_pool{rank}d": _pool(rank) for kind in ("avg", "max") for rank in (1, 2, 3)},
    "glu": _along_argument(1, default=-1),
    "pad": _pad,
}
