"""The passes without gradients between one update and the next: evaluations, rollouts, teachers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parity.subjects.script.lines import Step
from parity.subjects.script.probe.torch import dropout_private as dropout
from parity.subjects.script.probe.torch.census import Census, has_parameters
from parity.subjects.script.probe.torch.passes import Passes, autocast_dtype
from parity.subjects.script.probe.torch.runtimes_private import only_passes_on
from parity.subjects.script.probe.torch.tape import Tape
from parity.subjects.torch.nesting import tensors_in

MOST_PASSES, MOST_INPUTS, MOST_OUTPUTS = 4096, 2**24, 2**23
"""The last two are in entries. After so many outputs, only the inputs are recorded."""


class Evaluation:
    """Only the outermost call inside any wrapper is recorded."""

    def __init__(self, tape: Tape, census: Census, after: int, guarded: Callable[[], Any]) -> None:
        self._tape, self._census, self._guarded = tape, census, guarded
        self.step, self._passes = Step(step=-after, infers=True), Passes(tape, -after)
        self._is_in_a_call = False
        self._inputs = self._outputs = 0
        self._weights: dict[int, int | None] | None = None

    def call(self, module: nn.Module, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        layer = self._census.layers.get(id(module))
        if self._is_in_a_call or layer is None or self.step.is_cut_short:
            return run()
        if only_passes_on(module) or not has_parameters(module):
            return run()
        with self._guarded():
            self._enter(layer, args, kwargs)
        self._is_in_a_call, drawn = True, dropout.generator_states()
        try:
            output = run()
        finally:
            self._is_in_a_call = False
        with self._guarded():
            if drawn != dropout.generator_states():
                self.step.random = [layer]
            self._outputs += _entries(output)
            if self._outputs <= MOST_OUTPUTS and not self.step.is_cut_short:
                self._passes.returned(layer, output, is_root=True)
            self._passes.made(output)
        return output

    def before_a_step(self) -> None:
        self.step.has_next_weights = self._weights is not None and self._weights == self._marks()

    def close(self) -> None:
        if self._passes.count or self.step.is_cut_short:
            self._passes.describe(self.step)
            self._tape.add(self.step)

    def _enter(self, layer: int, args: Any, kwargs: Any) -> None:
        self._inputs += _entries((args, kwargs))
        if self._inputs > MOST_INPUTS or self._passes.count >= MOST_PASSES:
            self.step.is_cut_short = True
            return
        if self._weights is None and _has_tokens((args, kwargs)):
            self._weights = self._marks()
        self.step.autocast = autocast_dtype() or self.step.autocast
        self._passes.enter(layer, args, kwargs)

    def _marks(self) -> dict[int, int | None]:
        return {each.id: each.mark() for each in self._census.variables if each.role == "weight"}


def _tensors(nest: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(nest, "").values() if isinstance(each, torch.Tensor)]


def _entries(nest: Any) -> int:
    return sum(each.numel() for each in _tensors(nest))


def _has_tokens(nest: Any) -> bool:
    return any(each.ndim == 2 and not each.is_floating_point() for each in _tensors(nest))
