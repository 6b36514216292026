"""Feeds the reference at its model's call, where nothing earlier can be fed."""

from collections import Counter
from typing import Any

import torch

from parity.subjects.script.probe.torch import raw
from parity.subjects.script.probe.torch.feeding import values
from parity.subjects.script.probe.torch.feeding.ledger import Ledger
from parity.subjects.script.sources import Part
from parity.subjects.torch.nesting import with_tensors


class Inputs:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._passes: Counter[int] = Counter()

    def fed(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        feed, step = self._ledger.feed, self._ledger.step
        number, self._passes[step] = self._passes[step], self._passes[step] + 1
        if not feed or number >= len(passes := feed.passes.get(str(step), [])):
            return args, kwargs
        if not passes[number]:
            return args, kwargs
        pieces = [
            (self._given(step, each), slice(each.start, each.stop)) for each in passes[number]
        ]
        own = {**dict(enumerate(args)), **kwargs}
        rows = values.rows_in(own)

        def new(name: str, tensor: Any) -> Any:
            theirs = [(each[name], at) for each, at in pieces if name in each]
            if len(theirs) == len(pieces) and tensor.shape[:1] == (rows,):
                if all(each.shape[1:] == tensor.shape[1:] for each, _ in theirs):
                    whole = torch.cat([each[at] for each, at in theirs]).to(tensor)
                    return whole.requires_grad_(tensor.requires_grad)
            elif theirs and all(torch.equal(each.to(tensor), tensor) for each, _ in theirs):
                return tensor
            self._ledger.misfit(f"the model's argument {name[1:]}")
            return tensor

        fed = with_tensors(own, "", lambda n, t: new(n, t) if isinstance(t, torch.Tensor) else t)
        return tuple(fed[at] for at in range(len(args))), {name: fed[name] for name in kwargs}

    def _given(self, step: int, part: Part) -> dict[str, torch.Tensor]:
        run = self._ledger.recording_of(part.rank)
        return {
            line.part: raw.read(run, line)
            for line in run.tensors("input", step)
            if line.batch == part.number
        }
