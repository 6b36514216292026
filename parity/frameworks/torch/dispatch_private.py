"""torch's private dispatch mode, apart from `private`, which takes seconds to import DTensor."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves, tree_map


class AfterEachOperation(TorchDispatchMode):
    """Shows a function each dense tensor that an operation has made or written to.

    It gets the operation's name without underscores at the ends, its arguments and that tensor.
    """

    def __init__(self, see: Callable[[str, Sequence[Any], torch.Tensor], None]) -> None:
        super().__init__()
        self._see = see

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch's compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return result
        writes = op._schema.is_mutable
        # A few operations return their argument's memory without saying so.
        given = set() if writes else {_address(each) for each in _dense(args)}
        name = op.overloadpacket.__name__.strip("_").removeprefix("foreach_")
        for each in _dense(args[0] if writes and result is None else result):
            if _address(each) not in given:
                self._see(name, args, each)
        return result


@dataclass(frozen=True)
class Operation:
    """One call of one of torch's operations, which has not run yet."""

    _op: Any
    arguments: Sequence[Any]
    _keywords: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self._op.overloadpacket.__name__)

    @property
    def is_view(self) -> bool:
        """`torch.tensor` ends in an operation that only claims to be one."""
        views = self._op.is_view or torch.Tag.inplace_view in self._op.tags
        return views and self.name != "lift_fresh"

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self._op.tags

    @property
    def is_collective(self) -> bool:
        """These write to their arguments without saying so."""
        return bool(self._op.namespace == "c10d")

    def named(self) -> dict[str, Any]:
        """Its arguments, but for those at their defaults."""
        names = (each.name for each in self._op._schema.arguments)
        return dict(zip(names, self.arguments, strict=False)) | self._keywords

    def given(self, changes: dict[str, Any]) -> "Operation":
        values = list((named := self.named() | changes).values())[: len(self.arguments)]
        return Operation(self._op, values, {name: named[name] for name in self._keywords})

    def run(self, **keywords: Any) -> Any:
        return self._op(*self.arguments, **self._keywords | keywords)

    def on(self, first: Any) -> "Operation":
        return replace(self, arguments=(first, *self.arguments[1:]))

    def reading(self, change: Callable[[Any], Any]) -> "Operation":
        """With every argument changed that it does not write to."""
        written = self._written()

        def changed(where: int | str, value: Any) -> Any:
            if where in written:
                return value
            return tree_map(change, value) if isinstance(value, list | tuple) else change(value)

        arguments = [changed(at, each) for at, each in enumerate(self.arguments)]
        return Operation(self._op, arguments, {k: changed(k, v) for k, v in self._keywords.items()})

    def tensors_made(self, result: Any) -> list[torch.Tensor]:
        """With those that it has written to."""
        given: dict[int | str, Any] = dict([*enumerate(self.arguments), *self._keywords.items()])
        found = tree_leaves([result, *(given.get(where) for where in self._written())])
        return [each for each in found if isinstance(each, torch.Tensor)]

    def _written(self) -> list[int | str]:
        schema = self._op._schema
        return [
            each.name if each.kwarg_only else at
            for at, each in enumerate(schema.arguments if schema.is_mutable else ())
            if each.alias_info and each.alias_info.is_write
        ]


class InPlaceOfEachOperation(TorchDispatchMode):
    """Has a function give each operation's result. It sees DTensors, and not their local parts."""

    def __init__(self, run: Callable[[Operation], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(Operation(op, args, kwargs or {}))


class BeneathOtherModes(InPlaceOfEachOperation):
    """It may start inside another mode, and stop outside it."""

    def start(self) -> None:
        with _disable_current_modes():
            _push_mode(self)

    def stop(self) -> None:
        modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        for each in reversed(modes):
            if each is not self:
                _push_mode(each)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For our own arithmetic, which no mode is to widen, round or take for the script's."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _dense(nest: Any) -> list[torch.Tensor]:
    return [
        each
        for each in tree_leaves(nest)
        if type(each) in (torch.Tensor, torch.nn.Parameter)
        and each.layout == torch.strided
        and not (each.is_meta or each._is_zerotensor())
        and each.numel()
    ]


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
