"""The data axis: replicas of the split model, and differentiable moves of rows between them.

Outside a call of the model every replica has the whole batch and whole gradients. Inside it, the
gradient of whatever all replicas share is each one's term of a sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.moves import pack, paired_move, shards_of, whole
from tensor_parallel_keras.runtimes.torch.tensor import SplitTensor

Change = Callable[[torch.Tensor], torch.Tensor]


class Replicas:
    """The processes that hold the same shards as this one."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.size, self.index = group.size(), group.rank()

    def add(self, term: torch.Tensor) -> torch.Tensor:
        total = term.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        return total

    def gather(self, part: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        """Along axis 0, where each replica has its entry of `sizes`."""
        padded = part.new_zeros(max(sizes), *part.shape[1:])
        padded[: len(part)] = part.detach()
        raw = padded.view(-1).view(torch.uint8)  # not every backend sends every dtype
        parts = [torch.empty_like(raw) for _ in sizes]
        dist.all_gather(parts, raw, group=self._group)
        parts = [each.view(part.dtype).view(padded.shape) for each in parts]
        rows = torch.cat([each[:size] for each, size in zip(parts, sizes, strict=True)])
        return _laid_out_like(part, len(rows)).copy_(rows)

    def joined(self, part: torch.Tensor, axis: int) -> torch.Tensor:
        """The replicas' parts of an activation, end to end, for looking at."""
        part = whole(part).detach().movedim(axis, 0)
        sizes = self.gather(torch.tensor([len(part)], device=part.device), [1] * self.size)
        return self.gather(part, sizes.tolist()).movedim(0, axis)

    def shared(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The same values, whose gradients are summed over the replicas on their way back."""
        cuts = [each.cut if isinstance(each, SplitTensor) else None for each in tensors]
        local = [shards_of(t, cut)[0] if cut else t for t, cut in zip(tensors, cuts, strict=True)]
        shared = _Shared.apply(self, *local) if local else ()
        return [pack([t], cut, True) if cut else t for t, cut in zip(shared, cuts, strict=True)]

    def counted_once(self, loss: torch.Tensor) -> torch.Tensor:
        """For a loss that every replica has computed alike, inside a call."""
        return _moved(whole(loss), torch.detach, lambda gradient: gradient * (self.index == 0))


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicas: Replicas, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.replicas, ctx.tensors = replicas, [each.detach() for each in tensors]
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """One all-reduce for each dtype. What no replica has used keeps no gradient."""
        replicas, tensors = ctx.replicas, ctx.tensors
        has = torch.tensor([each is not None for each in gradients], device=tensors[0].device)
        used = replicas.add(has.int()).nonzero().flatten().tolist()
        totals: list[torch.Tensor | None] = [None] * len(tensors)
        for dtype in dict.fromkeys(tensors[i].dtype for i in used):
            chosen = [i for i in used if tensors[i].dtype == dtype]
            terms = [
                torch.zeros_like(tensors[i]) if gradients[i] is None else whole(gradients[i])
                for i in chosen
            ]
            total = _moved(torch.cat([t.flatten() for t in terms]), replicas.add, torch.detach)
            for i, part in zip(chosen, total.split([t.numel() for t in terms]), strict=True):
                totals[i] = part.view(tensors[i].shape)
        return None, *totals


@dataclass(frozen=True)
class Shares:
    """A batch of `count` rows, in blocks. Axis 0 of a tensor may have several entries to a row."""

    replicas: Replicas
    count: int

    @property
    def sizes(self) -> list[int]:
        each, rest = divmod(self.count, self.replicas.size)
        return [each + (index < rest) for index in range(self.replicas.size)]

    def enter(self, batch: torch.Tensor) -> torch.Tensor:
        """This replica's rows of an argument of the model."""
        return on_rows(batch, lambda each: _moved(each, self._own, self._all))

    def leave(self, part: torch.Tensor) -> torch.Tensor:
        """All rows of an output of the model."""
        return on_rows(part, lambda each: _moved(each, self._all, self._own))

    def gathered(self, part: torch.Tensor) -> torch.Tensor:
        """All rows, for a layer that needs them."""

        def back(gradient: torch.Tensor) -> torch.Tensor:
            return self._own(self.replicas.add(gradient))

        return on_rows(part, lambda each: _moved(each, self._all, back))

    def padded(self, part: torch.Tensor) -> torch.Tensor:
        """Zeros for the other replicas' rows, for a layer that needs only their number."""

        def pad(each: torch.Tensor) -> torch.Tensor:
            batch = _laid_out_like(each, sum(self._lengths(each))).zero_()
            self._own(batch).copy_(each)
            return batch

        return on_rows(part, pad)

    def own(self, batch: torch.Tensor) -> torch.Tensor:
        """This replica's rows of what such a layer returns."""
        return on_rows(batch, self._own)

    def span(self, length: int) -> slice:
        """This replica's part of an axis that has all rows."""
        index, entries = self.replicas.index, length // self.count
        start = sum(self.sizes[:index])
        return slice(start * entries, (start + self.sizes[index]) * entries)

    def _own(self, batch: torch.Tensor) -> torch.Tensor:
        return batch[self.span(len(batch))]

    def _all(self, part: torch.Tensor) -> torch.Tensor:
        return self.replicas.gather(part, self._lengths(part))

    def _lengths(self, part: torch.Tensor) -> list[int]:
        entries, rest = divmod(len(part), self.sizes[self.replicas.index])
        if rest:
            raise RuntimeError(
                f"A tensor of the shape {tuple(part.shape)} does not have the same number of "
                "entries for each row of the batch. This model can't be given a data axis."
            )
        return [entries * size for size in self.sizes]


def on_rows(tensor: torch.Tensor, change: Change) -> torch.Tensor:
    """Apply a change of axis 0 to a tensor's shard, and to its mask."""
    if isinstance(tensor, SplitTensor) and tensor.cut.axis:
        result = pack([change(shard) for shard in shards_of(tensor, tensor.cut)], tensor.cut)
    else:
        result = change(whole(tensor))
    if (mask := private.get_keras_mask(tensor)) is not None:
        has_rows = mask.shape[:1] == tensor.shape[:1]
        private.set_keras_mask(result, change(whole(mask)) if has_rows else mask)
    return result


def _moved(tensor: torch.Tensor, there: Change, back: Change) -> torch.Tensor:
    def way(change: Change) -> Callable[[torch.Tensor], tuple[torch.Tensor]]:
        return lambda each: (change(whole(each)).detach(),)

    return paired_move(way(there), way(back), tensor)[0]


def _laid_out_like(part: torch.Tensor, length: int) -> torch.Tensor:
    """An empty tensor in the same memory order, since torch's dropout draws in that order."""
    order = sorted(range(part.ndim), key=lambda axis: -part.stride(axis))
    shape = (length, *part.shape[1:])
    return torch.empty_permuted(shape, order, dtype=part.dtype, device=part.device)
