"""Meets the calls that a training loop makes, and records what goes through them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from parity.frameworks.torch.ranks import is_dtensor, local
from parity.subjects.script.lines import Dropout, Tensor
from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.sites import calling_line
from parity.subjects.script.probe.torch import dropout_private as dropout
from parity.subjects.script.probe.torch import masks
from parity.subjects.script.probe.torch.border import slots_of
from parity.subjects.script.probe.torch.by_hand import Followed
from parity.subjects.script.probe.torch.census import has_parameters
from parity.subjects.script.probe.torch.feeding import Feeder
from parity.subjects.script.probe.torch.gradients import clipping_factor
from parity.subjects.script.probe.torch.held import LocalVariable
from parity.subjects.script.probe.torch.loop import Loop
from parity.subjects.script.probe.torch.passes import autocast_dtype
from parity.subjects.script.probe.torch.warm_up import marks_of
from parity.subjects.torch.nesting import tensors_in

_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "maximize")
Function = Callable[..., Any]


class Watcher:
    def __init__(self, process: Process) -> None:
        self.loop, self.feeder, self._process = Loop(process), Feeder(process), process
        self._hidden = self._in_optimizer = self._has_saved_at = 0
        self._tracking, self._scale = False, 1.0

    def call(self, plain: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def unwatched() -> Any:
            with dropout.off_in(module, args, self.saw_dropout):
                return plain(module, *args, **kwargs)

        def run() -> Any:
            loop = self.loop
            is_untracked = loop.stack and not (self._tracking or loop.in_backward)
            if is_untracked and loop.evaluation and loop.is_the_loop():
                return loop.evaluation.call(module, args, kwargs, unwatched)
            return unwatched()

        if self.loop.over and self.loop.looking_on:  # another thread has ended the recording
            self._process.stop()
        if self._hidden or self.loop.in_backward or not self.loop.is_the_loop():
            return run()
        depth = len(self.loop.stack)
        with self.loop.guarded():
            layer, is_root = self._enter(module)
            if is_root and layer is not None:
                if not self.loop.tape.is_muted:
                    args, kwargs = self.feeder.at_the_model(args, kwargs)
                self.loop.passes.enter(layer, args, kwargs)
                self.loop.round(True)
                if threads := self._process.orders.threads:
                    torch.set_num_threads(threads)
        hides = bool(self.loop.stack) and not self._tracking  # a pass that trains nothing
        watched = layer is not None and self._process.orders.reference
        drawn = dropout.generator_states() if watched else None
        self._hidden += hides
        try:
            output = run()
        finally:
            self._hidden -= hides
            del self.loop.stack[depth:]
        with self.loop.guarded():
            if layer is not None:
                self.loop.passes.returned(layer, output, is_root)
                if drawn and drawn != dropout.generator_states():
                    self.loop.step.random.append(layer)
            elif is_root:
                self.loop.passes.made(output)
            if is_root and self._process.orders.infers:
                self.loop.round(False)
        return output

    def backward(self, plain: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.loop.in_backward or not self.loop.is_the_loop():
            return plain(tensors, *args, **kwargs)
        with self._going_back(accumulating=True):
            with self.loop.guarded():
                given = args[0] if args else kwargs.get("grad_tensors")
                tensors = self._losses(tensors, given)
            plain(tensors, *args, **kwargs)
        with self.loop.guarded():
            reached = self.loop.gradients.after_backward(self._scale)
            self.loop.reached.update(each.id for each in reached)
            own = set(self.loop.census.in_no_optimizer())
            self.loop.by_hand.follow(
                [Followed(v, v.tensor.grad, False) for v in reached if v in own]
            )
        return None

    def grad(self, plain: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.loop.in_backward or self.loop.stack or not self.loop.is_the_loop():
            return plain(outputs, inputs, *args, **kwargs)
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        with self._going_back(accumulating=False):
            results = plain(outputs, inputs, *args, **kwargs)
        with self.loop.guarded():
            self._returned(outputs, inputs, results)
        return results

    def clip(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        if self.loop.gradients.backwards and self.loop.is_the_loop():
            with self.loop.guarded(), self.loop.by_hand.blind():
                self.loop.gradients.before_clipping()
        norm = plain(*args, **kwargs)
        limit = args[1] if len(args) > 1 else kwargs.get("max_norm")
        self.loop.tape.clipped_by = clipping_factor(norm, limit)
        return norm

    def save(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        if args and not (self.loop.calls or self.loop.step.step > 1) and self.loop.is_the_loop():
            with contextlib.suppress(RecursionError):  # what holds itself holds no weights
                self.loop.saved |= marks_of(tensors_in(args[0], "").values())
        if (
            self.loop.calls
            and self._has_saved_at != self.loop.step.step
            and self.loop.is_the_loop()
        ):
            self._has_saved_at = self.loop.step.step
            with self.loop.guarded():
                self.loop.border.file_is_saved(self._has_saved_at, self.loop.census.variables)
        return plain(*args, **kwargs)

    def leave_group(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        """Shards can't be placed afterwards, and no further pass will end the step."""
        if self.loop.is_the_loop():
            with self.loop.guarded():
                self.loop.settle()
        return plain(*args, **kwargs)

    def loss_scaled(self, scaler: Any) -> None:
        self._scale = scaler.get_scale()
        self.loop.border.scaled_by(scaler)

    def gathered_for_metrics(self, accelerator: Any) -> None:
        if self.loop.evaluation:
            self.loop.evaluation.step.drops_repeats = True

    def scaler_step(self, plain: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        calls = self.loop.calls
        result = plain(scaler, *args, **kwargs)
        has_updated = self.loop.calls != calls or self.loop.by_hand.has_written
        if (
            self.loop.gradients.backwards
            and scaler.is_enabled()
            and not (has_updated or self.loop.over)
        ):
            with self.loop.guarded():
                self.loop.step.skipped = True
                self.loop.stepped()
        return result

    def saw_dropout(self, kind: str, rate: float | None, given: Any) -> None:
        self.loop.dropout = True
        if masks.is_traced(given):
            self.loop.compiled_dropout |= self._may_train
            return
        if (
            self.loop.evaluation
            and self.loop.stack
            and not (self._tracking or self.loop.in_backward)
        ):
            self.loop.evaluation.step.dropout = True
        line = Dropout(
            layers=[],
            kind=kind,
            batch=self.loop.passes.count,
            rate=rate,
            rows=self.loop.passes.rows,
        )
        line.layers = [each for each in self.loop.stack if each is not None]
        line.recomputed, (line.mask, line.value) = bool(self.loop.in_backward), masks.draw(given)
        trains = (
            self._tracking if self.loop.stack else self.loop.in_backward or torch.is_grad_enabled()
        )
        if trains and self._may_train and self.loop.is_the_loop():
            self.loop.dropouts.append(line)
        masks.save_for_backward(given)

    def before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any, compiled: bool) -> Any:
        self._in_optimizer += 1
        if self._process.orders.threads:  # or an update might not be the other side's to the bit
            torch.set_num_threads(1)
        self.loop.has_optimizer_since = False
        self.loop.step.float32_correction |= compiled or any(
            each.get("capturable") or each.get("differentiable") for each in optimizer.param_groups
        )
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._entering(optimizer, kwargs.get("grad_scale", 1.0))
            return None

        def watched() -> Any:
            loss = closure()
            self._entering(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    def after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._in_optimizer -= 1
        if not self.loop.gradients.backwards or self.loop.over:
            return  # such a step only makes room for the optimizer's state
        with self.loop.guarded(), self.loop.by_hand.blind():
            self.loop.round(False)
            for held, _ in self.loop.census.of(optimizer, self.loop.tape):
                if not self._process.orders.reference:
                    self.loop.tape.gradient_if_changed(self._line("reduced", held), held)
                for name, slot in slots_of(optimizer, held):
                    slot = slot if is_dtensor(slot) else held.part_of(slot)
                    self.loop.tape.write(self._line("slot", held, name), slot)
                self.loop.border.after_optimizer(held, optimizer)
            if not self._in_optimizer:
                self.loop.stepped()
                if self._process.orders.bare:
                    self.loop.ahead(optimizer)

    def _enter(self, module: nn.Module) -> tuple[int | None, bool]:
        """Returns the layer, if its output is to be recorded, and whether it is the outermost."""
        is_root = not self.loop.stack
        if is_root:
            if not has_parameters(module):
                return None, False
            self.loop.settle()
            self._tracking = torch.is_grad_enabled() and (
                self.loop.census.has_optimizer
                or (self._may_train and any(each.requires_grad for each in module.parameters()))
            )
            self._tracking |= self._process.orders.infers
            self.loop.has_called = True
            if not (self._process.steps_done or self.loop.gradients.backwards):
                self.loop.early.add(module)
            if self._tracking:
                self.loop.begin(module)
            elif self.loop.calls and self.loop.is_last and not self._process.orders.goes_on:
                self.loop.end()
        layer = self.loop.census.layers.get(id(module))
        if layer is not None:
            self.loop.called.add(layer)
        wrapped = layer in self.loop.stack
        self.loop.stack.append(layer)
        if layer is None or wrapped or not self._tracking:
            return None, is_root
        self._note_site(str(layer))
        self.loop.step.autocast = autocast_dtype() or self.loop.step.autocast
        return layer, is_root

    def _losses(self, tensors: Any, given: Any) -> Any:
        """Record the lone numbers that a backward pass starts from."""
        roots = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        seeds = given if isinstance(given, tuple | list) else [given] * len(roots)
        for number, (root, seed) in enumerate(zip(roots, seeds, strict=False)):
            if isinstance(root, torch.Tensor) and root.numel() == 1:
                of = self.loop.gradients.backwards - 1
                line = Tensor(kind="loss", step=self.loop.step.step, of=of, call=number)
                line.factor = (1.0 if seed is None else float(local(seed))) / self._scale
                self.loop.tape.write(line, root)
                self.loop.gradients.losses.append(line)
                if self._process.orders.damping != 1 and seed is None:
                    roots[number] = root * self._process.orders.damping
        return roots if self._process.orders.damping != 1 else tensors

    def _returned(self, outputs: Any, inputs: Any, results: Any) -> None:
        """By `torch.autograd.grad`. They may be what the script updates its weights with."""
        found = tensors_in([inputs] if isinstance(inputs, torch.Tensor) else inputs, "")
        gradients = tensors_in(results, "")
        by_tensor = {id(each): gradients.get(name) for name, each in found.items()}
        own = ((v, by_tensor.get(id(v.tensor))) for v in self.loop.census.in_no_optimizer())
        followed = [self.loop.gradients.returned(v, each) for v, each in own if each is not None]
        if followed:
            lone = (each for each in tensors_in(outputs, "").values() if each.numel() == 1)
            self.loop.sources += [each.detach().clone() for each in lone]
        self.loop.by_hand.follow(followed)

    @contextlib.contextmanager
    def _going_back(self, accumulating: bool) -> Iterator[None]:
        with self.loop.guarded():
            self.loop.settle()
            if not self._in_optimizer or not self.loop.step.step:
                self.loop.begin(None)
            self._note_site("backward")
            self.loop.tape.keep_draft()
            self.loop.gradients.before_backward(
                self.loop.by_hand.followed, self.loop.passes_gone_back
            )
            self.loop.by_hand.follow([])
            self.loop.passes.close()
            self.loop.passes.accumulating, self.loop.passes_gone_back = (
                accumulating,
                self.loop.passes.count,
            )
            self.loop.gradients.backwards += 1
            self.loop.gradients.accumulated |= accumulating
            self.loop.round(True)
        self.loop.in_backward += 1
        try:
            yield
        finally:
            self.loop.in_backward -= 1
            self.loop.round(False)

    def _entering(self, optimizer: Optimizer, factor: object = 1.0) -> None:
        """The gradients are final, but for a fused optimizer's scale or DeepSpeed's `factor`."""
        if not self.loop.gradients.backwards or self.loop.over:
            return
        with self.loop.guarded(), self.loop.by_hand.blind():
            step, scale = self.loop.step, getattr(optimizer, "grad_scale", None)
            scale = 1.0 if scale is None else float(scale)
            scale /= factor if isinstance(factor, float) and factor else 1.0
            self._note_site("step")
            step.skipped |= bool(getattr(optimizer, "found_inf", False))
            for held, group in self.loop.census.of(optimizer, self.loop.tape):
                self.loop.tape.prepare(step.step, [held])
                self.loop.border.before_optimizer(step.step, held, optimizer)
                step.optimizers[held.id] = type(optimizer).__name__
                step.settings[held.id] = _settings(group)
                if self.loop.gradients.to_an_optimizer(held, scale):
                    self.loop.reached.add(held.id)
            self.loop.round(True)

    def _note_site(self, what: str) -> None:
        if what not in self.loop.step.sites and (line := calling_line()):
            self.loop.step.sites[what] = line

    @property
    def _may_train(self) -> bool:
        return self.loop.census.has_optimizer or self._process.orders.by_hand is not False

    def _line(self, kind: Any, held: LocalVariable, part: str = "") -> Tensor:
        return Tensor(kind=kind, step=self.loop.step.step, of=held.id, part=part)


def _settings(group: dict[str, Any]) -> dict[str, float]:
    found = {}
    for name in _SETTINGS:
        several = isinstance(value := group.get(name), tuple | list)
        for number, each in enumerate(value if several else [value]):  # type: ignore[arg-type]
            if isinstance(each, int | float | torch.Tensor) and math.isfinite(each):
                found[f"{name}[{number}]" if several else name] = float(each)
    return found
