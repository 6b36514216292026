"""Operations that rearrange one tensor's entries. The cut follows its axis."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

from tensor_parallel_keras.runtimes.torch.call import Call, Rule
from tensor_parallel_keras.runtimes.torch.moves import pack, shards_of
from tensor_parallel_keras.runtimes.torch.tensor import Cut, SplitTensor


def _is_unary(call: Call) -> bool:
    return sum(isinstance(tensor, SplitTensor) for tensor in call.tensors) == 1 and isinstance(
        call.args[0], SplitTensor
    )


def _each(x: SplitTensor, cut: Cut, change: Callable[[torch.Tensor], torch.Tensor]) -> SplitTensor:
    return pack([change(shard) for shard in shards_of(x, x.cut)], cut, x.is_weight)


def _to_shape(
    x: SplitTensor, cut: Cut, shape: torch.Size, how: Callable[..., torch.Tensor]
) -> SplitTensor:
    """Give each shard its part of the whole `shape`."""
    shards = [
        how(shard, (*shape[: cut.axis], length, *shape[cut.axis + 1 :]))
        for shard, (_, length) in zip(shards_of(x, x.cut), cut.spans, strict=True)
    ]
    return pack(shards, cut, x.is_weight)


def _dry_run(call: Call) -> torch.Tensor:
    """The result without its values. It raises what torch would for the whole tensor."""
    x = call.args[0]
    return call.on(torch.empty(x.shape, dtype=x.dtype, device="meta"))


def _reshape(call: Call) -> Any:
    """Works where a new axis starts at the split one, and each shard is whole rows of it."""
    x = call.args[0]
    reinterprets = any(isinstance(operand, torch.dtype) for operand in call.operands)
    if not _is_unary(call) or x.numel() == 0 or reinterprets:
        return NotImplemented
    new = _dry_run(call)
    before, length = prod(x.shape[: x.cut.axis]), x.shape[x.cut.axis]
    starts = [axis for axis in range(new.ndim) if prod(new.shape[:axis]) == before]
    if not starts:
        return NotImplemented
    # All of these but the last have length 1.
    axis = next((axis for axis in reversed(starts) if new.shape[axis] == length), starts[-1])
    old_row, new_row = prod(x.shape[x.cut.axis + 1 :]), prod(new.shape[axis + 1 :])
    if any(size * old_row % new_row for size in x.cut.sizes):
        return NotImplemented
    cut = Cut(x.cut.mesh, axis, tuple(size * old_row // new_row for size in x.cut.sizes))
    return _to_shape(x, cut, new.shape, torch.reshape)


def _expand(call: Call) -> Any:
    if not _is_unary(call):
        return NotImplemented
    x, new = call.args[0], _dry_run(call)
    axis = x.cut.axis + new.ndim - x.ndim
    if new.shape[axis] != x.shape[x.cut.axis]:
        return NotImplemented
    return _to_shape(x, x.cut.on(axis), new.shape, torch.broadcast_to)


def _permute(call: Call) -> Any:
    x = call.args[0]
    # Each axis of the probe has its own length, which shows where it went.
    probe = call.on(torch.empty(tuple(range(1, x.ndim + 1)), device="meta"))
    return _each(x, x.cut.on(probe.shape.index(x.cut.axis + 1)), call.on)


def _index(call: Call) -> Any:
    """Basic indexing that takes all of the split axis."""
    x, index = call.args
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return NotImplemented
    skipped = x.ndim - sum(type(item) in (int, slice) for item in items)
    if skipped < 0:
        return NotImplemented
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [slice(None)] * skipped

    position = [i for i, item in enumerate(items) if item is not None][x.cut.axis]
    item, length = items[position], x.shape[x.cut.axis]
    if not isinstance(item, slice) or item.indices(length) != (0, length, 1):
        return NotImplemented
    items[position] = slice(None)
    axis = sum(not isinstance(item, int) for item in items[:position])
    return _each(x, x.cut.on(axis), lambda shard: shard[tuple(items)])


def _repeat(call: Call) -> Any:
    """Each entry the same number of times, as attention repeats key and value heads."""
    x, repeats, axis = call.args[0], call.argument(1, "repeats"), call.argument(2, "dim")
    if not _is_unary(call) or axis is None or torch.as_tensor(repeats).numel() != 1:
        return NotImplemented
    times, cut = int(repeats), x.cut
    if axis % x.ndim == cut.axis:
        cut = Cut(cut.mesh, cut.axis, tuple(size * times for size in cut.sizes))
    return _each(x, cut, lambda shard: shard.repeat_interleave(times, axis))


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ["flatten", "ravel", "reshape", "squeeze", "unflatten", "unsqueeze", "view"], _reshape
    ),
    **dict.fromkeys(
        ["T", "mT", "moveaxis", "movedim", "permute", "swapaxes", "t", "transpose"], _permute
    ),
    "__getitem__": _index,
    "broadcast_to": _expand,
    "expand": _expand,
    "repeat_interleave": _repeat,
}
