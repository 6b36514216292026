"""Differentiable moves between whole tensors, shards and `SplitTensor` tensors.

They come in pairs, and the backward pass of each is its partner:

    pack shards into a SplitTensor     unpack it
    all-gather shards            slice a whole tensor
    all-reduce partial sums      hand a whole tensor to every rank

So an ordinary tensor's gradient is whole too, and a partial sum never leaves the rule that made it.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.mesh import Mesh, Tensors
from tensor_parallel_keras.runtimes.torch.tensor import Cut, SplitTensor

Way = Callable[..., tuple[torch.Tensor, ...]]

_REMEMBERED = 16  # enough for the branches of one block, without keeping every activation alive
_recent: ContextVar[OrderedDict[Any, Any] | None] = ContextVar("recent moves", default=None)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, there: Way, back: Way, *tensors: torch.Tensor) -> Tensors:
        ctx.ways = back, there
        return there(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with private.without_rules():
            return None, None, *_move(*ctx.ways, *gradients)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: SplitTensor, value: SplitTensor) -> SplitTensor:
        target.shards = value.shards
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


def needs_gradient(*tensors: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _move(there: Way, back: Way, *tensors: torch.Tensor) -> Tensors:
    return _Move.apply(there, back, *tensors) if needs_gradient(*tensors) else there(*tensors)


@contextmanager
def forward_pass() -> Iterator[None]:
    """Inside it, the uses of one tensor share one collective: query, key and value, for one."""
    token = _recent.set(OrderedDict())
    try:
        yield
    finally:
        _recent.reset(token)


def in_forward_pass() -> bool:
    return _recent.get() is not None


def _shared(purpose: object, source: torch.Tensor, move: Callable[[], Tensors]) -> Tensors:
    recent = _recent.get()
    if recent is None or torch.is_inference_mode_enabled():
        return move()

    def versions(moved: Tensors) -> list[int]:
        shards = source.shards if isinstance(source, SplitTensor) else ()
        return [private.version(t) for t in (source, *shards, *moved) if not t.is_inference()]

    key = purpose, id(source), needs_gradient(source)
    _, moved, seen = recent.pop(key, (None, (), None))
    if seen != versions(moved):
        moved = move()
    recent[key] = source, moved, versions(moved)  # holding the source keeps its id taken
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)
    return moved


def pack(shards: Tensors, cut: Cut, is_weight: bool = False) -> SplitTensor:
    return _move(lambda *parts: (SplitTensor.of(parts, cut, is_weight),), cut.slice, *shards)[0]


def shards_of(tensor: torch.Tensor, cut: Cut) -> Tensors:
    """This process's shards of any tensor. One that is split another way is gathered first."""
    if isinstance(tensor, SplitTensor) and tensor.cut == cut:
        return _move(cut.slice, lambda *parts: (SplitTensor.of(parts, cut),), tensor)
    tensor = whole(tensor)
    if not needs_gradient(tensor):
        return cut.slice(tensor)
    return _shared(cut, tensor, lambda: _move(cut.slice, cut.join, tensor))


def whole(tensor: Any) -> Any:
    """An ordinary tensor for a `SplitTensor`, and anything else as it is."""
    if not isinstance(tensor, SplitTensor):
        return tensor
    cut = tensor.cut
    return _shared("whole", tensor, lambda: _move(cut.join, cut.slice, *shards_of(tensor, cut)))[0]


def _copy(mesh: Mesh) -> Way:
    def copy(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensor = whole(tensor)  # a custom gradient may be split
        return tuple(tensor.detach() for _ in mesh.ranks)

    return copy


def total(terms: Tensors, cut: Cut) -> torch.Tensor:
    """The sum of one term from each rank, each computed from its shard of `cut`."""
    return _move(cut.add, _copy(cut.mesh), *terms)[0]


def copies(tensor: torch.Tensor, mesh: Mesh) -> Tensors:
    """The whole tensor for each rank to use in its own way; their gradients are summed."""
    tensor = whole(tensor)
    if not needs_gradient(tensor):
        return [tensor] * len(mesh.ranks)
    return _shared(
        mesh, tensor, lambda: _move(_copy(mesh), lambda *g: (mesh.all_reduce(g),), tensor)
    )


def overwrite(target: SplitTensor, value: torch.Tensor) -> None:
    """Give `target` a new value in place, keeping its cut."""
    shards = shards_of(value, target.cut)
    if not needs_gradient(target, value):
        for old, new in zip(target.shards, shards, strict=True):
            old.copy_(new)
    elif target.is_leaf and target.requires_grad:
        raise RuntimeError("A leaf tensor that requires a gradient cannot be changed in place.")
    else:
        _Overwrite.apply(target, pack(shards, target.cut))


def paired_move(there: Way, back: Way, *tensors: torch.Tensor) -> Tensors:
    """A move whose backward pass is `back`, and the other way round."""
    return _move(there, back, *tensors)
