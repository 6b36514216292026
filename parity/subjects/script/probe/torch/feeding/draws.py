"""The random numbers that a loop draws: recorded by their place in the code, or fed."""

import contextlib
import os
import sys
import threading
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from parity.subjects.script.probe.torch.feeding import values
from parity.subjects.script.probe.torch.feeding.generators_private import in_backward
from parity.subjects.script.probe.torch.feeding.ledger import Ledger
from parity.subjects.script.sources import Draw, FedDraws

_BETWEEN = (f"{__name__.partition('.')[0]}.", "torch.", "numpy.", "random.")
"""The modules that lie between a script's line and a generator."""
_NO_DATA = ("torch.utils.data.dataloader.", "torch.nn.init.", "torch._dynamo", "torch._inductor")
_MOST_EARLY_DRAWS, _MOST_EARLY_BYTES = 4096, 1 << 26
"""What one place may draw before the first pass, if that is to be taken for a first batch."""
_Stream = tuple[str, int]
"""A place, and how many models are in eval mode: an evaluation often draws at the same place."""


class Draws:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._streams: dict[_Stream, list[Draw]] = defaultdict(list)
        self._counts: Counter[_Stream] = Counter()
        self._early_bytes: Counter[_Stream] = Counter()
        self._in_training: set[_Stream] = set()
        self._evaluated: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._mode: int | None = None
        """That of the first pass, once there has been one."""
        self._given: dict[int, Any] = {}
        """By the checksum of the script's own draw, which a recomputation draws again."""
        self._loading = threading.local()

    def follow_modes(self) -> None:
        plain = nn.Module.eval

        def eval(module: Any) -> Any:
            self._evaluated[id(module)] = module
            return plain(module)

        nn.Module.eval = eval

    def training_begins(self) -> None:
        self._mode = self._mode_now()

    @contextlib.contextmanager
    def in_a_loader(self) -> Iterator[set[bool]]:
        """What is drawn there is not recorded. The set tells whether a global generator drew it."""
        before, self._loading.seen = getattr(self._loading, "seen", None), set()
        try:
            yield self._loading.seen
        finally:
            self._loading.seen = before

    def drawn(self, name: str, value: Any, is_global: bool) -> Any:
        if (seen := getattr(self._loading, "seen", None)) is not None:
            seen.add(is_global)
            return value
        if not (frame := _caller()):
            return value
        place = (
            f"{name.strip('_')} at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        )
        stream, sources = (place, self._mode_now()), self._ledger.sources
        if self._mode is None and (self._is_too_much(stream) or _builds_a_model(frame)):
            return value
        if not (found := values.encoded(value)):
            return value
        dtype, shape, data = found
        mark = zlib.crc32(data)
        if in_backward():
            return self._given.get(mark, value)
        if self._mode is None:
            self._early_bytes[stream] += len(data)
            sources.set_up[place] = zlib.crc32(data, sources.set_up.get(place, 0))
        else:
            self._in_training.add(stream)
        if self._mode in (None, stream[1]):
            kept = (
                0 if self._mode is None and self._is_too_much(stream) else self._ledger.keep(data)
            )
            self._streams[stream].append(Draw(self._ledger.step, dtype, shape, mark, kept))
        self._counts[stream] += 1
        feed = self._ledger.feed
        if feed and (fed := feed.draws.get(_name(stream))):
            value = self._given[mark] = self._fed(fed, self._counts[stream] - 1, value, place)
        return value

    def start_over(self) -> None:
        """What has been drawn so far came before the first step."""
        self._mode, self._in_training = None, set()
        for each in (each for draws in self._streams.values() for each in draws):
            each.step = 1

    def end(self) -> None:
        """Where loaders bring the data, what was drawn only before the first pass is none."""
        has_loaders = any(each.trained for each in self._ledger.sources.epochs)
        for stream, draws in self._streams.items():
            is_wanted = stream in self._in_training or not has_loaders
            if is_wanted and not self._is_too_much(stream, while_early=False):
                self._ledger.sources.draws[_name(stream)] = draws
            else:
                for each in draws:
                    self._ledger.forget(each.values)

    def _is_too_much(self, stream: _Stream, while_early: bool = True) -> bool:
        is_counted = while_early or stream not in self._in_training
        too_many = is_counted and self._counts[stream] >= _MOST_EARLY_DRAWS
        return too_many or self._early_bytes[stream] > _MOST_EARLY_BYTES

    def _mode_now(self) -> int:
        return sum(not each.training for each in list(self._evaluated.values()))

    def _fed(self, fed: FedDraws, number: int, own: Any, place: str) -> Any:
        if number >= len(fed.draws):  # it is for a step that is not judged
            return own
        pieces = []
        for part in fed.draws[number]:
            draw = self._ledger.sources_of(part.rank).draws[fed.theirs][part.number]
            value = values.decoded(
                draw.dtype, draw.shape, self._ledger.kept_by(part.rank, draw.values)
            )
            pieces.append(value[part.start : part.stop] if fed.is_by_rows else value)
        kept = slice(fed.is_by_rows, None)
        if any(_shape(each)[kept] != _shape(own)[kept] for each in pieces):
            self._ledger.misfit(f"the random numbers of {place}, whose shapes differ")
            return own
        if len(pieces) == 1:
            return pieces[0]
        is_tensor = isinstance(own, torch.Tensor)
        return torch.cat(pieces) if is_tensor else sys.modules["numpy"].concatenate(pieces)


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _name(stream: _Stream) -> str:
    return f"{stream[0]}#{stream[1]}"


def _caller() -> FrameType | None:
    """None where no data is drawn."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := f"{frame.f_globals.get('__name__')}.").startswith(_BETWEEN):
        if module.startswith(_NO_DATA):
            return None
        frame = frame.f_back
    return frame


def _builds_a_model(frame: FrameType | None) -> bool:
    while frame:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False
