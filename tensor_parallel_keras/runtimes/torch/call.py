"""One call of a torch function, and the ways to run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tensor_parallel_keras.runtimes.torch.mesh import Tensors
from tensor_parallel_keras.runtimes.torch.moves import copies, overwrite, pack, shards_of, whole
from tensor_parallel_keras.runtimes.torch.tensor import Cut, SplitTensor

_ASSIGNMENTS = frozenset(
    f"__{name}__"
    for name in [
        *("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    ]
)


_SEQUENCES = (list, tuple)


def _opened(values: Sequence[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, _SEQUENCES):
            found += _opened(value)
        else:
            found.append(value)
    return found


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, _SEQUENCES):
        return change(value)
    items = [_mapped(change, item) for item in value]
    return items if isinstance(value, list) else tuple(items)


@dataclass(frozen=True)
class Call:
    name: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @cached_property
    def operands(self) -> list[Any]:
        """The arguments, with lists opened, in the order in which `map` meets them."""
        return _opened((*self.args, *self.kwargs.values()))

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        return [operand for operand in self.operands if isinstance(operand, torch.Tensor)]

    @property
    def target(self) -> Any:
        """The argument that the call changes in place, if any."""
        underscored = self.name.endswith("_") and not self.name.endswith("__")
        if underscored or self.name in _ASSIGNMENTS or self.kwargs.get("inplace"):
            return self.argument(0, "tensor", self.kwargs.get("input"))
        return self.kwargs.get("out")

    def map(self, change: Callable[[Any], Any]) -> "Call":
        args = _mapped(change, self.args)
        kwargs = {name: _mapped(change, value) for name, value in self.kwargs.items()}
        return Call(self.name, self.func, args, kwargs)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def on(self, first: Any) -> Any:
        """Run with another first argument."""
        return self.func(first, *self.args[1:], **self.kwargs)

    def on_ranks(self, cut: Cut, parts: Sequence[Tensors]) -> list[Any]:
        """Run once for each rank here. `parts[i]` holds each one's stand-in for `tensors[i]`."""

        def run(index: int) -> Any:
            left = iter(parts)
            return self.map(lambda x: next(left)[index] if isinstance(x, torch.Tensor) else x).run()

        return [run(index) for index in range(len(cut.mesh.ranks))]

    def on_whole_tensors(self) -> Any:
        """Right for any operation: gather its operands, and write back those that it changes."""
        target = self.target
        targets = target if isinstance(target, list | tuple) else [target]
        changed = {id(t): (t, whole(t).clone()) for t in targets if isinstance(t, SplitTensor)}
        result = self.map(lambda x: changed[id(x)][1] if id(x) in changed else whole(x)).run()
        for split, value in changed.values():
            overwrite(split, value)
            if result is value:
                result = split
        return result


Rule = Callable[[Call], Any]
"""Runs a call on shards, or returns `NotImplemented` to have it run on whole tensors."""


def leader(tensors: Sequence[Any]) -> SplitTensor | None:
    """The split tensor whose cut the others follow."""
    splits = [tensor for tensor in tensors if isinstance(tensor, SplitTensor)]
    return next((split for split in splits if split.is_weight), splits[0] if splits else None)


def follow(tensor: torch.Tensor, cut: Cut, axis: int | None) -> Tensors:
    """An operand for each rank: cut along `axis`, or whole where it lacks it or broadcasts."""
    if axis is None or axis < 0 or tensor.shape[axis] != sum(cut.sizes):
        return copies(tensor, cut.mesh)
    return shards_of(tensor, cut.on(axis))


def follow_broadcast(tensor: torch.Tensor, cut: Cut, ndim: int) -> Tensors:
    """As `follow`, for an operand that is broadcast to a result of `ndim` axes."""
    return follow(tensor, cut, cut.axis - ndim + tensor.ndim)


def pack_results(results: list[Any], cut: Cut, is_weight: bool = False) -> Any:
    """One result from each rank's, be that a tensor or several."""
    if isinstance(results[0], torch.Tensor):
        return pack(results, cut, is_weight)
    return type(results[0])([pack(parts, cut, is_weight) for parts in zip(*results, strict=True)])
