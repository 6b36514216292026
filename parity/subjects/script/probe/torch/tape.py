"""Writes torch's tensors to the recording, and puts given ones in their place."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import torch

from parity.frameworks.rounding import EPS_OF_FLOAT32
from parity.frameworks.torch import ranks
from parity.frameworks.torch.dispatch_private import unobserved
from parity.frameworks.torch.ranks import is_dtensor, local
from parity.subjects.script.lines import Line, Tensor, runs_of
from parity.subjects.script.pool import NotKept, Pool
from parity.subjects.script.probe.draft import Draft
from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.torch import raw, sums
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
        self._unclipped: dict[int, Tensor] = {}
        self.clipped_by: float | None = None
        """What clipping has last multiplied all gradients by, if that is known."""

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

    @contextlib.contextmanager
    def unmuted(self) -> Iterator[None]:
        was_muted, self.is_muted = self.is_muted, False
        try:
            yield
        finally:
            self.is_muted = was_muted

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
        tensor, orders = raw.dense(tensor), self.process.orders
        if line.kind == "output" and orders.sums:
            tensor = sums.shrunk(line, tensor)
        line.dtype, line.shape = raw.dtype_name(tensor), tuple(tensor.shape)
        mark, parts = raw.named(data := raw.bytes_of(tensor))
        if mark == unless:
            return mark
        if not (parts and orders.supervisor):
            (self._draft or self.writer).add_values(line, data)
            return mark
        line.parts, line.kept = parts, self._keeps(line)
        line.largest = raw.largest(tensor) if tensor.is_floating_point() else None
        if not self._is_only_clipped(line, tensor) and line.kept:
            Pool(self.process.folder).put(parts, data)
        if line.kind == "unclipped":
            self._unclipped[line.of] = line
        self.add(line)
        return mark

    def _keeps(self, line: Tensor) -> bool:
        orders = self.process.orders
        if self._draft or (orders.reference and self.writer.world_size > 1):
            return True  # its ranks may have to be joined
        if (line.kind, line.step) == ("value", 1):
            return orders.keeps_own_start or not self._given_line(replace(line, kind="start"))
        is_meant = orders.left_out_of is None or line.of in orders.left_out_of
        return not (is_meant and line.kind in orders.left_out)

    def _is_only_clipped(self, line: Tensor, tensor: torch.Tensor) -> bool:
        """If so, the line is made to name the gradient before clipping, and the factor."""
        before = self._unclipped.pop(line.of, None) if line.kind == "gradient" else None
        if not (before and before.kept and self.clipped_by and tensor.itemsize > 2):
            return False
        if before.parts == line.parts or (before.dtype, before.shape) != (line.dtype, line.shape):
            return False
        product = raw.read(Pool(self.process.folder), replace(before, times=self.clipped_by))
        if raw.named(raw.bytes_of(product))[1] != line.parts:
            return False
        line.parts, line.times = before.parts, self.clipped_by
        return True

    def _given_line(self, line: Tensor) -> Tensor | None:
        given = None if self.is_muted else self.process.given
        return given.like(line) if given else None

    def given_for(self, line: Tensor, nudge: float = 0.0) -> torch.Tensor | None:
        """What is to take the place of the script's own tensor, if anything is."""
        if not (found := self._given_line(line)) or not self.process.given:
            return None
        try:
            tensor = raw.read(self.process.given, found)
        except NotKept:
            self.process.mark("not-kept")
            raise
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
            wanted = self._given_line(line)
            if wanted and wanted.parts and wanted.content == value.content and not nudge:
                self.add(replace(value, kind="start"))
            elif (given := self.given_for(line, nudge)) is not None:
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
