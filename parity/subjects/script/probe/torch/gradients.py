"""One step's gradients, from its first backward pass to its update."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from parity.frameworks.torch.dispatch_private import unobserved
from parity.frameworks.torch.ranks import is_dtensor, local
from parity.judge.constants import SHRUNK_GRADIENT
from parity.subjects.script.lines import BY_HAND, Step, Tensor
from parity.subjects.script.probe.torch import raw
from parity.subjects.script.probe.torch.by_hand import Followed
from parity.subjects.script.probe.torch.held import LocalVariable
from parity.subjects.script.probe.torch.tape import Tape


class Gradients:
    def __init__(self, tape: Tape, step: Step, variables: Sequence[LocalVariable]) -> None:
        self._tape, self._step, self._variables = tape, step, variables
        self.backwards = 0
        self.accumulated = False
        """Whether one of those has left gradients on the weights."""
        self.cleared: dict[int, int] = {}
        """By the backward passes after which all were thrown away: the forward passes till then."""
        self.losses: list[Tensor] = []
        self._clipped = False
        self._norms: dict[LocalVariable, float] = {}
        self._read: set[LocalVariable] = set()
        self._earlier: dict[LocalVariable, torch.Tensor] = {}
        """What the script has taken out of earlier passes, to add it up by itself."""

    def after_backward(self, scale: float) -> list[LocalVariable]:
        """Returns those that have a gradient."""
        found = {each: each.gradient() for each in self._variables}
        norms = {k: _norm(k, v) / scale for k, v in found.items() if v is not None}
        self._norms |= norms
        return list(norms)

    def returned(self, held: LocalVariable, gradient: torch.Tensor) -> Followed:
        """By `torch.autograd.grad`."""
        self._norms[held] = _norm(held, gradient)
        return Followed(held, gradient, is_returned=True)

    def before_backward(self, followed: Sequence[Followed], passes: int) -> None:
        """`followed` since the last one, which came after so many forward `passes`."""
        is_gone = any(self._norms.values()) and not any(map(_has_one, self._norms))
        taken = [each for each in followed if each.is_returned or (is_gone and each.is_carried)]
        for each in taken:
            self._earlier[each.held] = self._earlier.get(each.held, 0) + each.as_used().detach()
        if is_gone and not taken:
            self.cleared[self.backwards], self._clipped = passes, False

    def overflow_is_thrown_away(self) -> bool:
        now = [(k, k.gradient()) for k, norm in self._norms.items() if not math.isfinite(norm)]
        return bool(now) and all(v is None or math.isfinite(_norm(k, v)) for k, v in now)

    def before_clipping(self) -> None:
        if self._clipped:
            return
        self._clipped = True
        for held in self._variables:
            self._tape.gradient(self._line("unclipped", held), held)
            if (gradient := held.gradient()) is not None:
                self._compare_sizes(held, gradient, 1.0, is_first=True, is_last=False)

    def to_an_optimizer(self, held: LocalVariable, scale: float) -> bool:
        """Returns whether it has one. The optimizer will divide it by `scale`."""
        if held in self._read or (gradient := held.gradient()) is None:
            return False
        self._read.add(held)
        self._compare_sizes(held, gradient, scale, is_first=not self._clipped, is_last=True)
        self._tape.gradient(self._line("gradient", held), held, scale)
        return True

    def used_by_hand(self, followed: Followed) -> None:
        """The reference keeps its own, since nothing tells in time that this one is the last."""
        held, gradient = followed.held, followed.as_used().detach()
        self._compare_sizes(held, gradient, 1.0, is_first=not self._clipped, is_last=True)
        if held in self._earlier and followed.is_returned != self.accumulated:
            gradient, self._step.added_up = self._earlier[held] + gradient, True
        self._tape.write(self._line("gradient", held), held.own_part(gradient))
        self._step.optimizers[held.id], self._step.settings[held.id] = BY_HAND, {}

    def _compare_sizes(
        self, held: LocalVariable, now: torch.Tensor, scale: float, is_first: bool, is_last: bool
    ) -> None:
        if not (before := self._norms.get(held)):
            return
        step, ratio = self._step, _norm(held, now) / scale / before
        if is_first:
            step.rescaled = step.rescaled or not SHRUNK_GRADIENT < ratio < 1 / SHRUNK_GRADIENT
        if is_last:
            step.shrunk = bool(step.shrunk) or ratio < SHRUNK_GRADIENT

    def _line(self, kind: Any, held: LocalVariable) -> Tensor:
        return Tensor(kind=kind, step=self._step.step, of=held.id)


def dry_run(first: Gradients, second: Gradients) -> tuple[int, int]:
    """How many backward and forward passes at the start of the first step train nothing.

    What every step throws away is no dry run. It is a fault, or a runtime keeps it elsewhere.
    """
    extra = first.backwards - second.backwards
    backwards = extra if second.cleared else max(first.cleared, default=0)
    return (backwards, first.cleared[backwards]) if backwards in first.cleared else (0, 0)


def clipping_factor(norm: Any, limit: object) -> float | None:
    """As `clip_grad_norm_` computes it. It is only a guess, which is checked where it is used."""
    if not (isinstance(norm, torch.Tensor) and isinstance(limit, int | float)):
        return None
    if is_dtensor(norm) and not all(each.is_replicate() for each in norm.placements):
        return None
    norm = raw.dense(local(norm.detach()))
    with unobserved():
        return float(limit / (norm + 1e-6)) if norm.numel() == 1 else None


def _has_one(held: LocalVariable) -> bool:
    return (gradient := held.gradient()) is not None and _norm(held, gradient) != 0


def _norm(held: LocalVariable, gradient: torch.Tensor) -> float:
    return float(held.part_of(gradient.to_dense() if gradient.is_sparse else gradient).norm())
