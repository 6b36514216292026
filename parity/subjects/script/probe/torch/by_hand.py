"""Sees the updates that no `torch.optim.Optimizer` makes: a plain class's, or a loop's own.

From a backward pass to the next pass, it looks at each operation. A weight's gradient is final when
it first meets a tensor that is no gradient, such as a momentum, or when the weight is written to.
Reducing, scaling and clipping come before that.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from parity.frameworks.torch.dispatch_private import BeneathOtherModes, Operation, tree_leaves
from parity.frameworks.torch.ranks import local
from parity.subjects.script.probe.torch.compiler_private import with_compiler_paused
from parity.subjects.script.probe.torch.held import LocalVariable, has_memory
from parity.subjects.script.probe.torch.runtimes_private import is_real

_PACKING = ("copy", "cat", "stack", "chunk_cat", "split_with_sizes_copy")
_CLEARING = ("zero", "fill")
Write = Literal["computed", "copied", "broadcast"]


@dataclass(eq=False)
class Followed:
    held: LocalVariable
    gradient: torch.Tensor
    """The script's own tensor, which it may have let go of since."""
    is_returned: bool
    """By `torch.autograd.grad`."""
    attribute: torch.Tensor | None = None
    """What `.grad` was when last looked at."""
    address: int = 0
    """Of the weight."""
    final: torch.Tensor | None = None
    writes: set[Write] = field(default_factory=set)
    is_carried: bool = False
    """The gradient has gone into another tensor, so it may count although it is then cleared."""

    def as_used(self) -> torch.Tensor:
        return self.gradient if self.final is None else self.final

    def make_final(self) -> None:
        if self.final is None:
            self.final = self.gradient.detach().clone()


class _Memory:
    """Finds variables by the memory of one of their tensors, through any view or `.data`."""

    def __init__(self, tensors: Iterable[tuple[Followed, torch.Tensor]]) -> None:
        self._by_storage: dict[int, list[tuple[Followed, int, int]]] = defaultdict(list)
        for followed, tensor in tensors:
            if extent := _extent(followed.held.part_of(tensor)):
                self._by_storage[extent[0]].append((followed, *extent[1:]))

    def under(self, tensors: Iterable[torch.Tensor]) -> Iterator[Followed]:
        for storage, start, stop in filter(None, map(_extent, tensors)):
            found = self._by_storage.get(storage, ())
            yield from (each for each, first, last in found if first < stop and start < last)


class _Mode(BeneathOtherModes):
    __torch_dispatch__ = with_compiler_paused(BeneathOtherModes.__torch_dispatch__)


class ByHand:
    def __init__(self, before_write: Callable[[Write], None]) -> None:
        self._before_write, self._mode = before_write, _Mode(self._run)
        self.followed: list[Followed] = []
        self._is_blind = False

    @property
    def has_written(self) -> bool:
        return any(each.writes for each in self.followed)

    def follow(self, followed: list[Followed]) -> None:
        """As a backward pass ends."""
        if self.followed:
            self._mode.stop()
        self.followed = followed
        for each in followed:
            each.attribute, each.address = each.held.gradient(), _address(each.held.tensor)
        self._weights = _Memory((each, each.held.tensor) for each in followed)
        self._gradients = _Memory((each, each.gradient) for each in followed)
        if followed:
            self._mode.start()

    def pause(self) -> None:
        """As a forward pass begins."""
        if self.followed:
            self._mode.stop()
            self._notice_assignments()

    @contextlib.contextmanager
    def blind(self) -> Iterator[None]:
        """To what the probe itself does with the gradients."""
        before, self._is_blind = self._is_blind, True
        try:
            yield
        finally:
            self._is_blind = before

    def _run(self, operation: Operation) -> Any:
        if self._is_blind:
            return operation.run()
        self._notice_assignments()
        if operation.is_view:
            return operation.run()
        name = operation.name.strip("_").removeprefix("foreach_")
        given = [t for t in tree_leaves(operation.named()) if isinstance(t, torch.Tensor)]
        gradients = list(self._gradients.under(given))
        if operation.is_collective:
            self._communicated(name, given, gradients)
            return operation.run()
        meets_others = any(map(self._is_no_gradient, given)) and name not in _PACKING
        if gradients and (meets_others or name in _CLEARING):
            for each in gradients:
                each.make_final()
        if len(given) > len(written := operation.tensors_made(None)):  # decay alone is no update
            for each in self._weights.under(written):
                self._write(each, "copied" if name in _PACKING else "computed")
        result = operation.run()
        if gradients and any(map(self._is_no_gradient, operation.tensors_made(result))):
            for each in gradients:
                each.is_carried = True
        return result

    def _communicated(self, name: str, given: list[torch.Tensor], own: list[Followed]) -> None:
        for each in own if name.startswith(("allreduce", "reduce")) else ():
            if not each.writes and "scatter" not in name:
                each.final = None
        for each in self._weights.under(given) if name == "broadcast" else ():
            self._write(each, "broadcast")

    def _notice_assignments(self) -> None:
        """To `.grad` or to `.data`, which are no operations."""
        has_changed = False
        for each in self.followed:
            if (now := each.held.gradient()) is not None and now is not each.attribute:
                each.gradient, each.attribute, has_changed = now, now, True
        if has_changed:
            self._gradients = _Memory((each, each.gradient) for each in self.followed)
        if (last := self.followed[-1]).address != (address := _address(last.held.tensor)):
            last.address = address
            self._write(last, "copied")

    def _write(self, followed: Followed, how: Write) -> None:
        self._before_write(how)
        followed.make_final()
        followed.writes.add(how)

    def _is_no_gradient(self, tensor: torch.Tensor) -> bool:
        return tensor.numel() > 1 and not any(self._gradients.under([tensor]))


def _extent(tensor: torch.Tensor) -> tuple[int, int, int] | None:
    """The address of its storage, and the range of bytes in that."""
    tensor = local(tensor)
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not (is_plain and is_real(tensor) and tensor.numel() and has_memory(tensor)):
        return None
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    first, size = tensor.storage_offset(), tensor.element_size()
    last = first + sum((length - 1) * step for length, step in steps)
    return tensor.untyped_storage().data_ptr(), first * size, (last + 1) * size


def _address(tensor: torch.Tensor) -> int:
    return (_extent(tensor) or (0,))[0]
