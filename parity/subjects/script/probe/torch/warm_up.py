"""Tells steps that a script undoes, by putting its first weights back, from those that count."""

import gc
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from parity.frameworks.torch.dispatch_private import unobserved
from parity.frameworks.torch.ranks import local
from parity.subjects.script.probe.torch import raw
from parity.subjects.script.probe.torch.held import LocalVariable, has_memory
from parity.subjects.script.probe.torch.runtimes_private import is_real


class FirstWeights:
    """Their checksums, as the first step begins."""

    def __init__(self, variables: Sequence[LocalVariable]) -> None:
        self._marks = {each: each.mark() for each in variables if each.role == "weight"}
        self._have_moved = False

    def look(self) -> None:
        """After an update."""
        self._have_moved = self._have_moved or any(self._moved())

    def are_back(self) -> bool:
        return self._have_moved and not any(self._moved())

    def are_kept(self, saved: set[int], in_use: Iterable[torch.Tensor]) -> bool:
        """Whether the script could put them back, from a file or from a copy that no model uses."""
        moved = list(self._moved())
        if any(self._marks[each] in saved for each in moved):
            return True
        # By the size of a tensor, and a run of its entries: the marks that would make it a copy.
        parts: dict[int, dict[tuple[int, int], set[int | None]]] = {}
        for each in moved:
            size, mark = each.value().numel(), self._marks[each]
            parts.setdefault(size, {}).setdefault((0, size), set()).add(mark)
            if each.whole and each.start is not None:  # FSDP's `state_dict` has whole weights
                run = each.start, each.start + size
                parts.setdefault(math.prod(each.whole), {}).setdefault(run, set()).add(mark)
        used = {id(each) for each in in_use}
        tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        return any(
            mark_of(own, *run) in marks
            for own in _readable(each for each in tensors if id(each) not in used)
            for run, marks in parts.get(own.numel(), {}).items()
        )

    def _moved(self) -> Iterator[LocalVariable]:
        return (each for each, mark in self._marks.items() if each.mark() != mark)


def marks_of(tensors: Iterable[object]) -> set[int]:
    own = _readable(each for each in tensors if isinstance(each, torch.Tensor))
    return {mark_of(each, 0, each.numel()) for each in own} - {-1}


def mark_of(tensor: torch.Tensor, start: int, stop: int) -> int:
    """-1 if its entries are all the same, as in any buffer of zeros."""
    with unobserved():
        entries = raw.dense(tensor.detach()).view(-1)[start:stop]
        is_varied = any((each != entries[:1]).any() for each in (entries[:64], entries))
        return raw.checksum(entries) if is_varied else -1


def _readable(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for each in (local(each) for each in tensors if is_real(each)):
        is_plain = type(each) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and each.is_floating_point() and is_real(each) and has_memory(each):
            yield each
