"""Convolutions with a kernel that is split by filters or by input channels."""

from itertools import pairwise
from typing import Any

import torch

from tensor_parallel_keras.runtimes.torch.call import Call, Rule
from tensor_parallel_keras.runtimes.torch.moves import copies, pack, shards_of, total
from tensor_parallel_keras.runtimes.torch.tensor import Cut, SplitTensor


def _convolution(call: Call) -> Any:
    if len(call.args) != 2 or len(call.tensors) != 2:
        return NotImplemented
    x, kernel = call.args
    groups, transposed = call.kwargs.get("groups", 1), "transpose" in call.name
    if not isinstance(kernel, SplitTensor) or kernel.cut.axis > 1 or x.ndim != kernel.ndim:
        return NotImplemented
    filter_axis = int(transposed)
    if x.shape[1] != kernel.shape[1 - filter_axis] * groups or (transposed and groups > 1):
        return NotImplemented
    if kernel.cut.axis == filter_axis:
        return _by_filters(call, x, kernel, groups)
    return _by_channels(call, x, kernel, groups)


def _convolve(call: Call, x: torch.Tensor, kernel: torch.Tensor, groups: int) -> torch.Tensor:
    if kernel.shape[0] == 1:
        # Outside float32, the CPU's backward pass refuses such a kernel if channels are last.
        kernel = kernel.contiguous()
    return call.func(x, kernel, **{**call.kwargs, "groups": groups})


def _never_empty(tensor: torch.Tensor, axis: int, length: int = 1) -> torch.Tensor:
    """Zeros in place of an empty shard, which torch refuses. They stay joined to the graph, since
    a rank that skipped the operation would also skip its collectives in the backward pass."""
    if tensor.shape[axis]:
        return tensor
    shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
    return torch.cat([tensor, tensor.new_zeros(shape)], axis)


def _by_filters(call: Call, x: torch.Tensor, kernel: SplitTensor, groups: int) -> SplitTensor:
    cut = kernel.cut
    shards = shards_of(kernel, cut)
    filters, channels = sum(cut.sizes) // groups, x.shape[1] // groups  # of one group
    # Where each rank has whole groups, as in a depthwise convolution, it needs only their channels.
    aligned = groups > 1 and not any(size % filters for size in cut.sizes)
    if aligned:
        sizes = tuple(size // filters * channels for size in cut.sizes)
        inputs = shards_of(x, Cut(cut.mesh, 1, sizes))
    else:
        inputs = copies(x, cut.mesh)

    results = []
    for local, shard, (start, length) in zip(inputs, shards, cut.spans, strict=True):
        if not length:
            local = _never_empty(local[:, :channels], 1, channels)
            results.append(_convolve(call, local, _never_empty(shard, cut.axis), 1)[:, :0])
        elif aligned or groups == 1:
            results.append(_convolve(call, local, shard, length // filters if aligned else 1))
        else:
            pieces = []
            for low, high in _runs(start, start + length, filters):
                first, last = low // filters, -(-high // filters)
                own = local[:, first * channels : last * channels]
                pieces.append(_convolve(call, own, shard[low - start : high - start], last - first))
            results.append(torch.cat(pieces, 1).contiguous(memory_format=_memory_format(local)))
    return pack(results, cut.on(1))


def _memory_format(x: torch.Tensor) -> torch.memory_format:
    """That of a convolution's result. Pieces of one filter would not show it to `torch.cat`."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return formats[x.ndim] if x.ndim in formats and x.stride(1) == 1 else torch.contiguous_format


def _runs(start: int, stop: int, group: int) -> list[tuple[int, int]]:
    """A range of filters as the end of one group, whole groups, and the start of another."""
    borders = [-(-start // group) * group, stop // group * group]
    return list(pairwise(sorted({start, stop, *(b for b in borders if start < b < stop)})))


def _by_channels(call: Call, x: torch.Tensor, kernel: SplitTensor, groups: int) -> torch.Tensor:
    cut = kernel.cut
    if groups == 1:
        inputs = shards_of(x, cut.on(1))
    else:
        inputs = [
            local.unflatten(1, (groups, -1)).narrow(2, *span).flatten(1, 2)
            for local, span in zip(copies(x, cut.mesh), cut.spans, strict=True)
        ]
    terms = [
        _convolve(call, _never_empty(local, 1, groups), _never_empty(shard, cut.axis), groups)
        for local, shard in zip(inputs, shards_of(kernel, cut), strict=True)
    ]
    return total(terms, cut)


RULES: dict[str, Rule] = {
    f"conv{kind}{rank}d": _convolution for kind in ("", "_transpose") for rank in (1, 2, 3)
}
