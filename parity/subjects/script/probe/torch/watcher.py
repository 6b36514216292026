"""Follows a training loop from the calls that it makes, and tells its steps apart.

A step begins with the first forward pass that tracks gradients. It takes in every optimizer that is
called before the next such pass, so several optimizers, or ZeRO's calls for each group, are one.
"""

import atexit
import contextlib
import math
import os
import socket
import threading
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from parity.core.errors import summary_of
from parity.frameworks.torch import rounding
from parity.frameworks.torch.ranks import is_dtensor, local
from parity.judge.constants import SHRUNK_GRADIENT
from parity.subjects.script.lines import Dropout, Step, Tensor
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.torch import dropout_private as dropout
from parity.subjects.script.probe.torch import masks
from parity.subjects.script.probe.torch.census import Census, has_parameters
from parity.subjects.script.probe.torch.feeding import Feeder
from parity.subjects.script.probe.torch.held import LocalVariable
from parity.subjects.script.probe.torch.passes import Passes
from parity.subjects.script.probe.torch.tape import Tape

MOST_PASSES = 1024
"""In one step. A script that takes more is not going to call an optimizer."""
MOST_SKIPPED = 32
_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "maximize")
Function = Callable[..., Any]


class Watcher:
    def __init__(self, process: Process) -> None:
        self.census = Census()
        self.casts: set[str] = set()
        self._process, self._tape = process, Tape(process)
        self.feeder = Feeder(process)
        self._step, self._passes = Step(step=0), Passes(self._tape, 0)
        self._counted = self._over = self._dropout = False
        self._dropouts: list[Dropout] = []
        """Those since the last call of an optimizer."""
        self._compiled_dropout = False
        self._taken = 0
        """The steps that are over, and count."""
        self._calls = self._calls_before = self._backwards = self._clips = 0
        """`_calls` are those of optimizers in this step, and `_calls_before` in the one before."""
        self._stack: list[int | None] = []
        self._hidden = self._in_optimizer = self._in_backward = 0
        self._tracking = False
        self._early: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._called: set[int] = set()
        self._reached: set[int] = set()
        self._read: set[int] = set()
        self._scale, self._norms = 1.0, dict[int, float]()
        self._rounding: contextlib.ExitStack | None = None
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._at_exit)

    def call(self, plain: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def run() -> Any:
            with dropout.off_in(module, args, self.saw_dropout):
                return plain(module, *args, **kwargs)

        if self._hidden or self._in_backward or not self._is_the_loop():
            return run()
        depth = len(self._stack)
        with self._guarded():
            layer, is_root = self._enter(module)
            if is_root and layer is not None:
                args, kwargs = self.feeder.at_the_model(args, kwargs)
                self._passes.enter(layer, args, kwargs)
                self._round(True)
        hides = bool(self._stack) and not self._tracking  # a pass that trains nothing
        watched = layer is not None and self._orders.reference
        drawn = dropout.generator_states() if watched else None
        self._hidden += hides
        try:
            output = run()
        finally:
            self._hidden -= hides
            del self._stack[depth:]
        with self._guarded():
            if layer is not None:
                self._passes.returned(layer, output, is_root)
                if drawn and drawn != dropout.generator_states():
                    self._step.random.append(layer)
            elif is_root:
                self._passes.made(output)
        return output

    def backward(self, plain: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or not self._is_the_loop():
            return plain(tensors, *args, **kwargs)
        with self._guarded():
            given = args[0] if args else kwargs.get("grad_tensors")
            tensors = self._losses(tensors, given)
        with self._going_back(accumulating=True):
            return plain(tensors, *args, **kwargs)

    def grad(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or self._stack or not self._is_the_loop():
            return plain(*args, **kwargs)
        with self._going_back(accumulating=False):
            return plain(*args, **kwargs)

    def clip(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        if self._backwards and not self._clips and self._is_the_loop():
            self._clips += 1
            with self._guarded():
                for held in self.census.variables:
                    self._tape.gradient(self._line("unclipped", held), held)
                    self._step.rescaled = self._step.rescaled or self._is_rescaled(held)
        return plain(*args, **kwargs)

    def loss_scaled(self, scaler: Any) -> None:
        self._scale = scaler.get_scale()

    def scaler_step(self, plain: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        calls = self._calls
        result = plain(scaler, *args, **kwargs)
        if self._calls == calls and self._backwards and scaler.is_enabled() and not self._over:
            with self._guarded():
                self._step.skipped = True
                self._stepped()
        return result

    def saw_dropout(self, kind: str, rate: float | None, given: Any) -> None:
        self._dropout = True
        if masks.is_traced(given):
            self._compiled_dropout |= self.census.has_optimizer
            return
        line = Dropout(
            layers=[], kind=kind, batch=self._passes.count, rate=rate, rows=self._passes.rows
        )
        line.layers = [each for each in self._stack if each is not None]
        line.recomputed, (line.mask, line.value) = bool(self._in_backward), masks.draw(given)
        trains = self._tracking if self._stack else self._in_backward or torch.is_grad_enabled()
        if trains and self.census.has_optimizer and self._is_the_loop():
            self._dropouts.append(line)
        masks.save_for_backward(given)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.census.add_optimizer(optimizer)
        if self._orders.bare and not self._step.step:
            with self._guarded():
                self._ahead(optimizer)

    def before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any, compiled: bool) -> Any:
        self._in_optimizer += 1
        self._step.float32_correction |= compiled or any(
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
        if not self._backwards or self._over:
            return  # such a step only makes room for the optimizer's state
        with self._guarded():
            self._round(False)
            for held, _ in self.census.of(optimizer, self._tape.writer):
                if not self._orders.reference:
                    self._tape.gradient_if_changed(self._line("reduced", held), held)
                for name, slot in optimizer.state.get(held.tensor, {}).items():
                    if isinstance(slot, torch.Tensor | int | float):
                        slot = torch.as_tensor(slot)
                        slot = slot if is_dtensor(slot) else held.part_of(slot)
                        self._tape.write(self._line("slot", held, str(name)), slot)
            if not self._in_optimizer:
                self._stepped()
                if self._orders.bare:
                    self._ahead(optimizer)

    def _enter(self, module: nn.Module) -> tuple[int | None, bool]:
        """Returns the layer, if its output is to be recorded, and whether it is the outermost."""
        is_root = not self._stack
        if is_root:
            if not has_parameters(module):
                return None, False
            self._tracking = torch.is_grad_enabled() and self.census.has_optimizer
            if self._tracking:
                self._begin(module)
            elif self._calls and self._is_last:
                self._stop()
            elif not self._step.step:
                self._early.add(module)
        layer = self.census.layers.get(id(module))
        if layer is not None:
            self._called.add(layer)
        wrapped = layer in self._stack
        self._stack.append(layer)
        if layer is None or wrapped or not self._tracking:
            return None, is_root
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            self._step.autocast = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        return layer, is_root

    def _begin(self, first: nn.Module | None) -> None:
        """A new step, unless one is under way."""
        if max(self._passes.count, self._backwards) > MOST_PASSES:
            self._stop(f"it took {MOST_PASSES:,} passes without calling an optimizer's step")
        if self._step.step and not self._calls and not self._skipped_by_hand():
            return
        if self._step.step:
            if self._is_last:
                self._stop()
            self._taken += self._counts
        if self._step.step - self._taken > MOST_SKIPPED:
            self._stop(f"loss scaling skipped {MOST_SKIPPED} steps, as its gradients overflow")
        self._process.begin_training()
        if not self._counted:
            self._take_census(first)
            layers = (self.census.layers.get(id(each)) for each in self._early)
            self._called.update(each for each in layers if each is not None)
        self._step = Step(step=self._step.step + 1)
        self._passes = Passes(self._tape, self._step.step)
        self._calls_before, self._calls, self._backwards, self._clips = self._calls, 0, 0, 0
        self._read, self._norms = set(), {}
        self._tape.prepare(self._step.step, self.census.variables)
        if self._orders.redrawn:  # only the first values are wanted of it
            self._stop()

    def _skipped_by_hand(self) -> bool:
        """Ends the step, if its gradients overflowed and the script has thrown them away."""
        overflowed = [
            v for v in self.census.variables if not math.isfinite(self._norms.get(v.id, 0))
        ]
        if overflowed and all(v.gradient() is None or math.isfinite(_norm(v)) for v in overflowed):
            self._step.skipped = True
            self._stepped()
        return self._step.skipped

    def _take_census(self, first: nn.Module | None) -> None:
        self._counted = True
        self.casts.clear()  # `start` shows what those of the set-up did
        self.census.take(self._tape.writer, first)
        for layer, name, tensor in self.census.caches():
            self._tape.write(Tensor(kind="cache", step=1, of=layer, part=name), tensor)

    def _losses(self, tensors: Any, given: Any) -> Any:
        """Record the lone numbers that a backward pass starts from."""
        if not self._in_optimizer:
            self._begin(None)
        roots = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        seeds = given if isinstance(given, tuple | list) else [given] * len(roots)
        for number, (root, seed) in enumerate(zip(roots, seeds, strict=False)):
            if isinstance(root, torch.Tensor) and root.numel() == 1:
                line = Tensor(kind="loss", step=self._step.step, of=self._backwards, call=number)
                line.factor = (1.0 if seed is None else float(local(seed))) / self._scale
                self._tape.write(line, root)
                if self._orders.damping != 1 and seed is None:
                    roots[number] = root * self._orders.damping
        return roots if self._orders.damping != 1 else tensors

    @contextlib.contextmanager
    def _going_back(self, accumulating: bool) -> Iterator[None]:
        with self._guarded():
            if not self._in_optimizer or not self._step.step:
                self._begin(None)
            self._passes.close()
            self._passes.accumulating = accumulating
            self._backwards += 1
            self._round(True)
        self._in_backward += 1
        try:
            yield
        finally:
            self._in_backward -= 1
            self._round(False)
        with self._guarded():
            for held in self.census.variables:
                if held.gradient() is not None:
                    self._reached.add(held.id)
                    self._norms[held.id] = _norm(held) / self._scale

    def _entering(self, optimizer: Optimizer, factor: object = 1.0) -> None:
        """The gradients are final, but for a fused optimizer's scale or DeepSpeed's `factor`."""
        if not self._backwards or self._over:
            return
        with self._guarded():
            step, scale = self._step, getattr(optimizer, "grad_scale", None)
            scale = 1.0 if scale is None else float(scale)
            scale /= factor if isinstance(factor, float) and factor else 1.0
            step.skipped |= bool(getattr(optimizer, "found_inf", False))
            for held, group in self.census.of(optimizer, self._tape.writer):
                self._tape.prepare(step.step, [held])
                step.optimizers[held.id] = type(optimizer).__name__
                step.settings[held.id] = _settings(group)
                if held.id in self._read or held.gradient() is None:
                    continue
                self._read.add(held.id)
                self._reached.add(held.id)
                if not self._clips:
                    step.rescaled = step.rescaled or self._is_rescaled(held, scale)
                if before := self._norms.get(held.id):
                    step.shrunk = (
                        bool(step.shrunk) or _norm(held) / scale < SHRUNK_GRADIENT * before
                    )
                self._tape.gradient(self._line("gradient", held), held, scale)
            self._round(True)

    def _is_rescaled(self, held: LocalVariable, scale: float = 1.0) -> bool | None:
        if not (before := self._norms.get(held.id)) or held.gradient() is None:
            return self._step.rescaled
        return not SHRUNK_GRADIENT < _norm(held) / scale / before < 1 / SHRUNK_GRADIENT

    def _stepped(self) -> None:
        step = self._step
        self._calls += 1
        step.batches, step.roots = self._passes.trained_on, list(self._passes.roots)
        step.called, step.reached = sorted(self._called), sorted(self._reached)
        step.dropout, step.unused = self._dropout, sorted(self._passes.unused)
        step.dropouts = (
            None if self._compiled_dropout else [*(step.dropouts or ()), *self._dropouts]
        )
        self._dropouts = []
        step.casts, step.stood_in = sorted(self.casts), sorted(self._process.stood_in)
        self._process.steps_done = step.step
        step.devices = sorted({_name_of(held.tensor.device) for held in self.census.variables})
        self._tape.writer.add(step)
        if self._is_last:
            self._tape.values(step.step + 1, self.census.variables)
            if self._calls == self._calls_before:  # or only the next pass shows that it is over
                self._stop()

    def _ahead(self, optimizer: Optimizer) -> None:
        """Prepare the next step now, since nothing will tell when its forward pass begins."""
        if not (self._step.step and self._is_last):
            if not self._counted:
                self._take_census(None)
            own = [held for held, _ in self.census.of(optimizer, self._tape.writer)]
            self._tape.prepare(self._step.step + 1, own)
            self._round(True)

    @property
    def _orders(self) -> Orders:
        return self._process.orders

    @property
    def _counts(self) -> bool:
        return self._orders.counts_skipped or not self._step.skipped

    @property
    def _is_last(self) -> bool:
        return self._counts and self._taken + 1 >= self._orders.steps

    def _line(self, kind: Any, held: LocalVariable, part: str = "") -> Tensor:
        return Tensor(kind=kind, step=self._step.step, of=held.id, part=part)

    def _round(self, on: bool) -> None:
        """Round each result at random, but not while the script loads its data."""
        if on and not self._rounding and self._orders.rounds:
            self._rounding = contextlib.ExitStack()
            self._rounding.enter_context(rounding.scope(self._orders.draw))
        elif not on and self._rounding and not self._in_backward:
            self._rounding.close()
            self._rounding = None

    def _is_the_loop(self) -> bool:
        in_main = threading.current_thread() is threading.main_thread()
        ours = not (self._over or self._process.watched_by)
        return in_main and ours and torch.utils.data.get_worker_info() is None

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A failure of ours must not pass for a crash of the script's."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._stop(f"it could not be recorded: {summary_of(error)}")

    def _stop(self, problem: str = "") -> NoReturn:
        self._over = True
        _ = self._tape.writer
        self._process.finish(problem)
        self._process.stop()

    def _forked(self) -> None:
        self._over = self._over or self._counted

    def _at_exit(self) -> None:
        if self._calls and self._is_last and not self._over:
            self._over = True
            self._process.finish()


def _settings(group: dict[str, Any]) -> dict[str, float]:
    found = {}
    for name in _SETTINGS:
        several = isinstance(value := group.get(name), tuple | list)
        for number, each in enumerate(value if several else [value]):  # type: ignore[arg-type]
            if isinstance(each, int | float | torch.Tensor) and math.isfinite(each):
                found[f"{name}[{number}]" if several else name] = float(each)
    return found


def _norm(held: LocalVariable) -> float:
    gradient = held.gradient()
    assert gradient is not None
    return float(held.part_of(gradient.to_dense() if gradient.is_sparse else gradient).norm())


def _name_of(device: torch.device) -> str:
    host = zlib.crc32(socket.gethostname().encode())
    return "cpu" if device.type == "cpu" else f"{device}:{host:08x}"
