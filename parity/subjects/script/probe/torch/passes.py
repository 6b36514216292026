"""One step's forward passes: what enters the model, and what each layer returns."""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from parity.frameworks.torch.dispatch_private import unobserved
from parity.frameworks.torch.ranks import local
from parity.judge.constants import NEAR_ZERO
from parity.subjects.script.lines import Place, Step, Tensor
from parity.subjects.script.probe.torch import raw
from parity.subjects.script.probe.torch.held import overwrite
from parity.subjects.script.probe.torch.runtimes_private import is_real
from parity.subjects.script.probe.torch.tape import Tape
from parity.subjects.torch.nesting import tensors_in


class Passes:
    """A pass lasts until the script calls one of its modules again, or a backward pass begins."""

    def __init__(self, tape: Tape, step: int) -> None:
        self._tape, self._step = tape, step
        self.count = 0
        self.roots: dict[int, None] = {}
        self.accumulating = False
        """Whether the backward pass under way is one that leaves gradients on the weights."""
        self.rows = 0
        """A checksum of the inputs of this pass."""
        self.unused: set[Place] = set()
        """The places of the outputs that no gradient has come back through."""
        self.tokens: dict[int, int] = {}
        """By pass: how many rows of the model's output a gradient has come back through."""
        self.unmatched: set[int] = set()
        """The passes that get tokens, and what another module has returned in an earlier one, as a
        decoder does. Equal tokens there are not equal rows."""
        self._makers: dict[int, tuple[int, int]] = {}
        """Of each of the `_results`: the layer and the pass."""
        self._open: list[int] = []
        self._calls: Counter[int] = Counter()
        self._reached: dict[bool, set[int]] = {True: set(), False: set()}
        self._results: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    def trained_on(self) -> list[int]:
        """Not those that only measured something, as a pipeline's first pass does its shapes."""
        return sorted(self._reached[True] or self._reached[False] or range(1, self.count + 1))

    def describe(self, step: Step) -> None:
        step.batches, step.roots = self.trained_on, list(self.roots)
        if step.infers:
            step.batches = [each for each in step.batches if each not in self.unmatched]
            step.has_unmatched = bool(self.unmatched)

    def close(self) -> None:
        self._open = []

    def enter(self, layer: int, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if not self._open or layer in self._open:
            self.count, self._open, self._calls = self.count + 1, [], Counter()
            self.rows = 0
        self._open.append(layer)
        self.roots[layer] = None
        is_given_earlier = has_floats = False
        for part, tensor in _tensors({**dict(enumerate(args)), **kwargs}):
            can_tell = type(tensor) is torch.Tensor or not tensor.grad_fn
            if can_tell and (key := id(local(tensor).untyped_storage())) in self._results:
                maker, batch = self._makers[key]
                is_given_earlier |= maker != layer and batch < self.count
            elif not (tensor.grad_fn or isinstance(tensor, torch.nn.Parameter)):
                has_floats |= tensor.is_floating_point() and "mask" not in part
                line = self._line("input", layer, part)
                line.tracked = tensor.requires_grad
                self._keep_tokens(line, tensor)
                self.rows = hash((self.rows, self._tape.write(line, tensor)))
        if is_given_earlier and not has_floats and len(self._open) == 1:
            self.unmatched.add(self.count)

    def returned(self, layer: int, output: Any, is_root: bool) -> None:
        self._calls[layer] += 1
        for part, tensor in _tensors(output):
            line = self._line("output", layer, part, self._calls[layer])
            self._tape.write(line, tensor)
            if (given := self._tape.given_for(line)) is not None:
                overwrite(local(tensor.detach()), given)
            self._keep_signs(line, tensor)
            # A frozen layer feeds the next without a gradient, but a model's output can't.
            if self._tape.process.orders.reference and (is_root or tensor.requires_grad):
                self.unused.add(line.place)
                if tensor.requires_grad:
                    tensor.register_hook(lambda _, at=line.place: self.unused.discard(at))
            if is_root and tensor.requires_grad:
                tensor.register_hook(partial(self._came_back, self.count))
        if is_root:
            self.made(output)

    def made(self, output: Any) -> None:
        """What a model returns is not data, even when it is detached and given to another."""
        for _, tensor in _tensors(output):
            if type(tensor) is torch.Tensor:
                self._results[id(tensor.untyped_storage())] = tensor.untyped_storage()
                self._makers[id(tensor.untyped_storage())] = (self._open or [-1])[-1], self.count

    def _came_back(self, batch: int, gradient: Any) -> None:
        self._reached[self.accumulating].add(batch)
        if type(gradient) is torch.Tensor and gradient.ndim > 1 and not gradient.is_sparse:
            with unobserved():
                self.tokens.setdefault(batch, int(gradient.any(-1).sum()))

    def _keep_tokens(self, line: Tensor, tensor: torch.Tensor) -> None:
        """A nudged run that generated other tokens would tell nothing of rounding."""
        run = self._tape.process.unnudged if self._tape.process.orders.infers else None
        if run and not tensor.is_floating_point() and (plain := run.like(line)):
            with unobserved():
                overwrite(local(tensor), raw.read(run, plain))

    def _keep_signs(self, line: Tensor, tensor: torch.Tensor) -> None:
        """A nudge that crossed a ReLU's corner would make a jump, and not rounding, the floor."""
        run = None if self._tape.process.orders.infers else self._tape.process.unnudged
        if not run or not (plain := run.like(line)):
            return
        ours, theirs = raw.copy_of(tensor), raw.read(run, plain)
        if ours.is_floating_point() and ours.shape == theirs.shape and ours.numel():
            with unobserved():
                near = theirs.abs() <= NEAR_ZERO * theirs.abs().max()
                crossed = near & ((ours > 0) != (theirs > 0))
                kept = torch.where(crossed, theirs, ours) if crossed.any() else None
            if kept is not None:
                overwrite(local(tensor.detach()), kept)

    def _line(self, kind: Any, layer: int, part: str, call: int = 1) -> Tensor:
        return Tensor(kind=kind, step=self._step, of=layer, part=part, batch=self.count, call=call)


def autocast_dtype() -> str:
    """Empty if autocast is off."""
    devices = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
    return next(
        (str(torch.get_autocast_dtype(each)).removeprefix("torch.") for each in devices), ""
    )


def _tensors(nest: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for part, each in tensors_in(nest, "").items():
        if isinstance(each, torch.Tensor) and each.layout == torch.strided and is_real(each):
            yield part, each
