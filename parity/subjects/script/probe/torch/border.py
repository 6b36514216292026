"""The probe's part in `--then`, in the run that saves, the one that resumes, and the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from parity.frameworks.torch.dispatch_private import unobserved
from parity.subjects.script.border import SKETCHED, Moment
from parity.subjects.script.encoding import encoded
from parity.subjects.script.lines import Tensor
from parity.subjects.script.probe.torch import raw
from parity.subjects.script.probe.torch.held import LocalVariable, has_memory, overwrite
from parity.subjects.script.probe.torch.tape import Tape

_MIXER, _CHUNK = 2654435761, 2**22


class Border:
    def __init__(self, tape: Tape, schedulers: Sequence[Any]) -> None:
        self._tape, self._process = tape, tape.process
        self._moments: dict[str, Moment] = {}
        self._schedulers = schedulers
        self._slots: dict[tuple[int, str], torch.Tensor] = {}
        self._scaler: Any = None

    def reach(self, moment: Moment, variables: Sequence[LocalVariable]) -> None:
        orders = self._process.orders
        if not (orders.saves or (orders.resumes and not moment.step)):
            return
        self._moments[moment.name] = moment
        moment.sketch, moment.totals = _sketch(variables)
        moment.schedules = [(type(each).__name__, each.last_epoch) for each in self._schedulers]
        moment.scaler = self._state()
        if moment.name == orders.moment:
            with self._tape.unmuted():
                self._tape.values(1, variables)
                for (key, name), slot in self._slots.items():
                    self._tape.write(Tensor(kind="slot", step=0, of=key, part=name), slot)

    def file_is_saved(self, step: int, variables: Sequence[LocalVariable]) -> None:
        """Buffers and averages may change after the optimizer, and be converted before the end."""
        if self._process.orders.moment == str(step):
            with self._tape.unmuted():
                self._tape.values(1, (each for each in variables if each.role != "weight"))

    def scaled_by(self, scaler: Any) -> None:
        """It has its state only once it has scaled something."""
        is_first, self._scaler = self._scaler is None, scaler
        for moment in self._moments.values() if is_first else ():
            moment.scaler = self._state()

    def give_weights(self, variables: Sequence[LocalVariable]) -> None:
        for held in variables:
            if (given := self._given(Tensor(kind="start", step=1, of=held.id))) is not None:
                overwrite(held.value(), given)

    def before_optimizer(self, step: int, held: LocalVariable, optimizer: Optimizer) -> None:
        if step != 1 or self._tape.is_muted:
            return
        for name, slot in slots_of(optimizer, held):
            line = Tensor(kind="slot", step=1, of=held.id, part=name)
            if self._process.orders.resumes:
                self._tape.write(replace(line, step=0), held.part_of(slot))
            elif (given := self._given(line)) is not None:
                overwrite(held.part_of(slot), given)

    def after_optimizer(self, held: LocalVariable, optimizer: Optimizer) -> None:
        """The optimizer may be gone by the time that the script ends."""
        for name, slot in slots_of(optimizer, held) if self._process.orders.moment else ():
            self._slots[held.id, name] = held.part_of(slot)

    def close(self) -> None:
        if self._moments:
            data = encoded(list(self._moments.values())).encode()
            self._tape.writer.add_bytes(Tensor(kind="border", step=0), data)

    def _given(self, line: Tensor) -> torch.Tensor | None:
        run = None if self._tape.is_muted else self._process.border
        return raw.read(run, found) if run and (found := run.like(line)) else None

    def _state(self) -> dict[str, float]:
        state = self._scaler.state_dict() if self._scaler else {}
        return {name.strip("_"): float(each) for name, each in state.items()}


def slots_of(optimizer: Optimizer, held: LocalVariable) -> Iterator[tuple[str, torch.Tensor]]:
    for name, slot in optimizer.state.get(held.tensor, {}).items():
        if isinstance(slot, torch.Tensor | int | float):
            yield str(name), torch.as_tensor(slot)


def _sketch(variables: Sequence[LocalVariable]) -> tuple[list[int], list[int]]:
    """Of each 4 bytes, since 16 bits have too few values to tell one step from the next."""
    found, total = set[int](), 0
    for value in (each.value() for each in variables if each.role == "weight"):
        if has_memory(value) and value.numel() > 1:
            with unobserved():
                data = raw.copy_of(value).view(-1).view(torch.uint8)
                for words in data[: len(data) // 4 * 4].view(torch.int32).split(_CHUNK):
                    hashes = (words[words != 0].long() * _MIXER) & 0xFFFFFFFF
                    found.update(hashes.topk(min(SKETCHED, len(hashes)), largest=False)[0].tolist())
                    total += int(hashes.sum())
    return sorted(found)[:SKETCHED], [total]
