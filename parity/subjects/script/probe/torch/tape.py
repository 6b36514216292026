"""Writes torch's tensors to the recording, and puts given ones in their place."""

import zlib
from collections.abc import Iterable
from functools import cached_property

import torch

from parity.frameworks.rounding import EPS_OF_FLOAT32
from parity.frameworks.torch import ranks
from parity.frameworks.torch.dispatch_private import unobserved
from parity.frameworks.torch.ranks import is_dtensor, local
from parity.subjects.script.lines import Line, Tensor, runs_of
from parity.subjects.script.probe.draft import Draft
from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.torch import raw
from parity.subjects.script.probe.torch.held import LocalVariable, has_memory, overwrite
from parity.subjects.script.probe.torch.meeting_private import meeting
from parity.subjects.script.recording import Writer


class Tape:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.is_muted = False
        """It then neither writes nor gives anything."""
        self._draft: Draft | None = None
        self._marks: dict[tuple[str, int], int] = {}
        self._prepared: set[tuple[int, int]] = set()

    @cached_property
    def writer(self) -> Writer:
        if not self.process.orders.supervisor:
            self.process.meeting = meeting()
        return self.process.writer("torch", ranks.process())

    @property
    def is_a_draft(self) -> bool:
        return self._draft is not None

    def begin_draft(self) -> None:
        self._draft = Draft(self.process.folder)

    def keep_draft(self) -> None:
        if self._draft:
            self._draft.copy_to(self.writer)
            self._draft = None

    def add(self, line: Line) -> None:
        if not self.is_muted:
            (self._draft or self.writer).add(line)

    def write(self, line: Tensor, tensor: torch.Tensor, unless: int | None = None) -> int:
        """Returns its checksum, which `unless` may be. No collective: others may be elsewhere."""
        if self.is_muted:
            return 0
        tensor = tensor.detach()
        if is_dtensor(tensor):
            from parity.frameworks.torch import dtensors

            if not all(_is_plain(each) for each in tensor.placements):
                return 0
            if part := dtensors.part_of(tensor):
                line.whole, line.index = tuple(tensor.shape), runs_of(part.place)
                line.term, line.factor = part.term, line.factor * part.factor
        if not has_memory(tensor := local(tensor)):
            return 0
        if tensor.is_floating_point() and tensor.itemsize == 1:
            tensor = tensor.float()
        tensor = raw.copy_of(tensor)
        line.dtype, line.shape = raw.dtype_name(tensor), tuple(tensor.shape)
        if (mark := zlib.crc32(data := raw.bytes_of(tensor))) != unless:
            (self._draft or self.writer).add_values(line, data)
        return mark

    def given_for(self, line: Tensor, nudge: float = 0.0) -> torch.Tensor | None:
        """What is to take the place of the script's own tensor, if anything is."""
        if self.is_muted or not (given := self.process.given) or not (found := given.like(line)):
            return None
        tensor = raw.read(given, found)
        if nudge and (tensor.is_floating_point() or tensor.is_complex()):
            return raw.nudged(tensor, nudge, self.process.seed_of_nudge(line))
        return tensor

    def gradient_if_changed(self, line: Tensor, held: LocalVariable) -> None:
        gradient, mark = held.gradient(), self._marks.get(("gradient", held.id))
        if gradient is not None and mark is not None:
            self.write(line, held.part_of(gradient), unless=mark)

    def values(self, step: int, variables: Iterable[LocalVariable]) -> None:
        for held in variables:
            self.write(Tensor(kind="value", step=step, of=held.id), held.value())

    def prepare(self, step: int, variables: Iterable[LocalVariable]) -> None:
        """Record each variable as a step begins, once, and then give it its value."""
        for held in variables:
            if (step, held.id) in self._prepared:
                continue
            self._prepared.add((step, held.id))
            value = Tensor(kind="value", step=step, of=held.id)
            mark = held.mark() if self.is_muted else self.write(value, held.value())
            self._marks["start", held.id] = mark or 0
            line = Tensor(kind="start", step=step, of=held.id)
            nudge = self.process.orders.nudge * (held.role != "buffer")
            if (given := self.given_for(line, nudge)) is not None:
                overwrite(held.value(), given)
                self._marks["start", held.id] = self.write(line, held.value())

    def has_moved(self, held: LocalVariable) -> bool:
        """Since this step began."""
        mark = held.mark()
        return mark is not None and mark != self._marks.get(("start", held.id), mark)

    def gradient(self, line: Tensor, held: LocalVariable, scale: float = 1.0) -> None:
        """Record it, and then give the optimizer another if there is one."""
        if (gradient := held.gradient()) is None:
            return
        line.factor = 1 / scale
        self._marks[line.kind, held.id] = self.write(line, held.own_part(gradient))
        if (given := self.given_for(line, self.process.orders.nudge and EPS_OF_FLOAT32)) is None:
            return
        with unobserved():
            given = given if scale == 1 else given * scale
        if gradient.is_sparse:
            held.tensor.grad = given.to(gradient.device).sparse_mask(gradient.coalesce())
        else:
            overwrite(held.part_of(gradient), given)


def _is_plain(placement: object) -> bool:
    """Any other partial value could be read only through a collective."""
    kind = type(placement).__name__
    return "Partial" not in kind or (kind == "Partial" and placement.reduce_op in ("sum", "avg"))  # type: ignore[attr-defined]
