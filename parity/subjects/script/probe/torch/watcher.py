"""Follows a training loop from the calls that it makes, and tells its steps apart.

A step begins with the first forward pass that tracks gradients. It takes in every update that comes
before the next such pass, so several optimizers, or ZeRO's calls for each group, are one. The
recording starts over if what it holds turns out to be no training.
"""

import atexit
import contextlib
import math
import multiprocessing.util
import os
import socket
import threading
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from parity.core.errors import summary_of
from parity.frameworks.torch import ranks, rounding
from parity.frameworks.torch.ranks import is_dtensor, local
from parity.subjects.script.lines import Dropout, Step, Tensor
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe import looking_on
from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.torch import dropout_private as dropout
from parity.subjects.script.probe.torch import masks
from parity.subjects.script.probe.torch.by_hand import ByHand, Followed, Write
from parity.subjects.script.probe.torch.census import Census, has_parameters
from parity.subjects.script.probe.torch.compiled import Compiled
from parity.subjects.script.probe.torch.feeding import Feeder
from parity.subjects.script.probe.torch.gradients import Gradients, dry_run
from parity.subjects.script.probe.torch.held import LocalVariable
from parity.subjects.script.probe.torch.passes import Passes
from parity.subjects.script.probe.torch.tape import Tape
from parity.subjects.script.probe.torch.warm_up import FirstWeights, marks_of
from parity.subjects.torch.nesting import tensors_in

MOST_PASSES = 1024
"""In one step. A script that takes more is not going to update its weights."""
MOST_EARLY_PASSES = 64
"""With no optimizer and no backward pass yet. More are no part of a step."""
MOST_SKIPPED = 32
_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "maximize")
Function = Callable[..., Any]


class Watcher:
    def __init__(self, process: Process) -> None:
        self.census = Census()
        self.casts: set[str] = set()
        self.compiled, self.feeder, self._process = Compiled(), Feeder(process), process
        self._over = self._dropout = self._tracking = False
        self._stack: list[int | None] = []
        self._hidden = self._in_optimizer = self._in_backward = 0
        self._early: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._scale, self._rounding = 1.0, contextlib.ExitStack()
        self._is_rounding = False
        self._by_hand = ByHand(self._before_write)
        self._undone = 0
        self._saved: set[int] = set()
        """Checksums of what the script has put in files before its first update."""
        self._ending = threading.Lock()
        self._begin_anew()
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._at_exit)

    def _begin_anew(self) -> None:
        """All that belongs to one recording."""
        self._tape = Tape(self._process)
        self._first_weights: FirstWeights | None = None
        """None until the census is taken."""
        self._began_without_optimizer = self._has_optimizer_since = False
        self._looking_on: looking_on.LookingOn | None = None
        self._may_undo: bool | None = None
        self._dropouts: list[Dropout] = []
        """Those since the last update."""
        self._compiled_dropout = False
        self._taken = 0
        """The steps that are over, and count."""
        self._calls = 0
        self._called: set[int] = set()
        self._reached: set[int] = set()
        self._open(0)
        self._first: tuple[Step, Gradients] = self._step, self._gradients

    def _open(self, number: int) -> None:
        self._step, self._passes = Step(step=number), Passes(self._tape, number)
        self._gradients = Gradients(self._tape, self._step, self.census.variables)
        self._calls_before, self._calls = self._calls, 0
        """The updates in the step before, and in this one."""
        self._passes_gone_back = 0
        self._sources: list[torch.Tensor] = []
        """What `torch.autograd.grad` has differentiated."""
        self._by_hand.follow([])

    def call(self, plain: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def run() -> Any:
            with dropout.off_in(module, args, self.saw_dropout):
                return plain(module, *args, **kwargs)

        if self._over and self._looking_on:  # another thread has ended the recording
            self._process.stop()
        if self._hidden or self._in_backward or not self._is_the_loop():
            return run()
        depth = len(self._stack)
        with self._guarded():
            layer, is_root = self._enter(module)
            if is_root and layer is not None:
                if not self._tape.is_muted:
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
        with self._going_back(accumulating=True):
            with self._guarded():
                given = args[0] if args else kwargs.get("grad_tensors")
                tensors = self._losses(tensors, given)
            plain(tensors, *args, **kwargs)
        with self._guarded():
            reached = self._gradients.after_backward(self._scale)
            self._reached.update(each.id for each in reached)
            own = set(self.census.in_no_optimizer())
            self._by_hand.follow([Followed(v, v.tensor.grad, False) for v in reached if v in own])
        return None

    def grad(self, plain: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or self._stack or not self._is_the_loop():
            return plain(outputs, inputs, *args, **kwargs)
        inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
        with self._going_back(accumulating=False):
            results = plain(outputs, inputs, *args, **kwargs)
        with self._guarded():
            self._returned(outputs, inputs, results)
        return results

    def clip(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        if self._gradients.backwards and self._is_the_loop():
            with self._guarded(), self._by_hand.blind():
                self._gradients.before_clipping()
        return plain(*args, **kwargs)

    def save(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        if args and not (self._calls or self._step.step > 1) and self._is_the_loop():
            with contextlib.suppress(RecursionError):  # what holds itself holds no weights
                self._saved |= marks_of(tensors_in(args[0], "").values())
        return plain(*args, **kwargs)

    def leave_group(self, plain: Function, *args: Any, **kwargs: Any) -> Any:
        """Shards can't be placed afterwards, and no further pass will end the step."""
        if self._is_the_loop():
            with self._guarded():
                self._settle()
        return plain(*args, **kwargs)

    def loss_scaled(self, scaler: Any) -> None:
        self._scale = scaler.get_scale()

    def scaler_step(self, plain: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        calls = self._calls
        result = plain(scaler, *args, **kwargs)
        has_updated = self._calls != calls or self._by_hand.has_written
        if self._gradients.backwards and scaler.is_enabled() and not (has_updated or self._over):
            with self._guarded():
                self._step.skipped = True
                self._stepped()
        return result

    def saw_dropout(self, kind: str, rate: float | None, given: Any) -> None:
        self._dropout = True
        if masks.is_traced(given):
            self._compiled_dropout |= self._may_train
            return
        line = Dropout(
            layers=[], kind=kind, batch=self._passes.count, rate=rate, rows=self._passes.rows
        )
        line.layers = [each for each in self._stack if each is not None]
        line.recomputed, (line.mask, line.value) = bool(self._in_backward), masks.draw(given)
        trains = self._tracking if self._stack else self._in_backward or torch.is_grad_enabled()
        if trains and self._may_train and self._is_the_loop():
            self._dropouts.append(line)
        masks.save_for_backward(given)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        if not (self.census.has_optimizer or self._over):
            self._has_optimizer_since = True
            if not self._first_weights:
                self._dropouts, self._compiled_dropout = [], False
            elif self._began_without_optimizer and not self._first[1].backwards and not self._stack:
                self._start_over()
        self.census.add_optimizer(optimizer)
        if self._orders.bare and not self._step.step:
            with self._guarded():
                self._ahead(optimizer)

    def before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any, compiled: bool) -> Any:
        self._in_optimizer += 1
        self._has_optimizer_since = False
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
        if not self._gradients.backwards or self._over:
            return  # such a step only makes room for the optimizer's state
        with self._guarded(), self._by_hand.blind():
            self._round(False)
            for held, _ in self.census.of(optimizer, self._tape):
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
            self._settle()
            self._tracking = torch.is_grad_enabled() and (
                self.census.has_optimizer
                or (self._may_train and any(each.requires_grad for each in module.parameters()))
            )
            if not (self._process.steps_done or self._gradients.backwards):
                self._early.add(module)
            if self._tracking:
                self._begin(module)
            elif self._calls and self._is_last:
                self._end()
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
        if max(self._passes.count, self._gradients.backwards) > MOST_PASSES:
            self._stop(f"it took {MOST_PASSES:,} passes without updating its weights")
        if self._step.step and self._was_set_up(first):
            self._start_over()
        if self._step.step and not self._calls and not self._skipped_by_hand():
            return
        if self._is_undone():
            self._undone += self._step.step
            self._start_over()
        if self._step.step:
            if self._is_last:
                self._end()
            self._taken += self._counts
        if self._step.step - self._taken > MOST_SKIPPED:
            self._stop(f"loss scaling skipped {MOST_SKIPPED} steps, as its gradients overflow")
        if not self._first_weights:
            self._take_census(first)
        self._open(self._step.step + 1)
        if self._step.step == 1:
            self._first = self._step, self._gradients
            self._process.begin_training()
        self._tape.prepare(self._step.step, self.census.variables)
        if self._orders.redrawn and not self._began_without_optimizer:
            self._stop()  # only the first values are wanted of it

    def _was_set_up(self, first: nn.Module | None) -> bool:
        """Whether the passes so far, which began with no optimizer, came before training."""
        if not self._began_without_optimizer:
            return False
        if self._has_optimizer_since:
            return bool(first or not self._passes.count)
        if not first or self._calls or self._step.step > 1:
            return False
        if self.census.is_outdated(first):
            return True
        if self._gradients.backwards:
            return False
        weights = (v for v in self.census.variables if v.role != "buffer" and not v.gathered)
        return self._passes.count >= MOST_EARLY_PASSES or any(map(self._tape.has_moved, weights))

    def _is_undone(self) -> bool:
        """A script that loses each update has a fault, so a lone step is undone only once."""
        may_be = self._step.step > 1 or not self._undone
        return bool(may_be and self._first_weights and self._first_weights.are_back())

    def _start_over(self) -> None:
        if self._looking_on:
            self._looking_on.end()
        self._by_hand.pause()
        self._round(False)
        self._process.start_over()
        self.census.forget()
        self._begin_anew()

    def _skipped_by_hand(self) -> bool:
        """Ends the step, if its gradients overflowed and the script has thrown them away."""
        if self._gradients.overflow_is_thrown_away():
            self._step.skipped = True
            self._stepped()
        return self._step.skipped

    def _take_census(self, first: nn.Module | None) -> None:
        self._began_without_optimizer = not self.census.has_optimizer
        self._has_optimizer_since = False
        self._tape.is_muted = self._undone < (self._orders.undone or 0) and not self._orders.redrawn
        if self._began_without_optimizer and not (self._orders.given and ranks.process()):
            self._tape.begin_draft()
        else:
            _ = self._tape.writer  # what is given depends on the rank
        if multiprocessing.parent_process():  # a forked one ends without `atexit`
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        self.casts.clear()  # `start` shows what those of the set-up did
        self.census.take(self._tape, first)
        self._first_weights = FirstWeights(self.census.variables)
        layers = (self.census.layers.get(id(each)) for each in self._early)
        self._called.update(each for each in layers if each is not None)
        for layer, name, tensor in self.census.caches():
            self._tape.write(Tensor(kind="cache", step=1, of=layer, part=name), tensor)

    def _losses(self, tensors: Any, given: Any) -> Any:
        """Record the lone numbers that a backward pass starts from."""
        roots = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        seeds = given if isinstance(given, tuple | list) else [given] * len(roots)
        for number, (root, seed) in enumerate(zip(roots, seeds, strict=False)):
            if isinstance(root, torch.Tensor) and root.numel() == 1:
                of = self._gradients.backwards - 1
                line = Tensor(kind="loss", step=self._step.step, of=of, call=number)
                line.factor = (1.0 if seed is None else float(local(seed))) / self._scale
                self._tape.write(line, root)
                self._gradients.losses.append(line)
                if self._orders.damping != 1 and seed is None:
                    roots[number] = root * self._orders.damping
        return roots if self._orders.damping != 1 else tensors

    def _returned(self, outputs: Any, inputs: Any, results: Any) -> None:
        """By `torch.autograd.grad`. They may be what the script updates its weights with."""
        found = tensors_in([inputs] if isinstance(inputs, torch.Tensor) else inputs, "")
        gradients = tensors_in(results, "")
        by_tensor = {id(each): gradients.get(name) for name, each in found.items()}
        own = ((v, by_tensor.get(id(v.tensor))) for v in self.census.in_no_optimizer())
        followed = [self._gradients.returned(v, each) for v, each in own if each is not None]
        if followed:
            lone = (each for each in tensors_in(outputs, "").values() if each.numel() == 1)
            self._sources += [each.detach().clone() for each in lone]
        self._by_hand.follow(followed)

    @contextlib.contextmanager
    def _going_back(self, accumulating: bool) -> Iterator[None]:
        with self._guarded():
            self._settle()
            if not self._in_optimizer or not self._step.step:
                self._begin(None)
            self._tape.keep_draft()
            self._gradients.before_backward(self._by_hand.followed, self._passes_gone_back)
            self._by_hand.follow([])
            self._passes.close()
            self._passes.accumulating, self._passes_gone_back = accumulating, self._passes.count
            self._gradients.backwards += 1
            self._gradients.accumulated |= accumulating
            self._round(True)
        self._in_backward += 1
        try:
            yield
        finally:
            self._in_backward -= 1
            self._round(False)

    def _entering(self, optimizer: Optimizer, factor: object = 1.0) -> None:
        """The gradients are final, but for a fused optimizer's scale or DeepSpeed's `factor`."""
        if not self._gradients.backwards or self._over:
            return
        with self._guarded(), self._by_hand.blind():
            step, scale = self._step, getattr(optimizer, "grad_scale", None)
            scale = 1.0 if scale is None else float(scale)
            scale /= factor if isinstance(factor, float) and factor else 1.0
            step.skipped |= bool(getattr(optimizer, "found_inf", False))
            for held, group in self.census.of(optimizer, self._tape):
                self._tape.prepare(step.step, [held])
                step.optimizers[held.id] = type(optimizer).__name__
                step.settings[held.id] = _settings(group)
                if self._gradients.to_an_optimizer(held, scale):
                    self._reached.add(held.id)
            self._round(True)

    def _before_write(self, how: Write) -> None:
        """To a weight, by hand. A copy may be the one that undoes the update."""
        self._count_step()
        if how == "copied" and self._first_weights and self._by_hand.has_written:
            self._first_weights.look()

    def _settle(self) -> None:
        """Ends the step, if the script has updated weights by itself since the backward pass."""
        self._by_hand.pause()
        followed = self._by_hand.followed
        if self._calls:  # the others are copies of what an optimizer has stepped, as under ZeRO
            updated = [each for each in followed if "computed" in each.writes]
        else:
            updated = [each for each in followed if each.writes or self._tape.has_moved(each.held)]
        if not updated:
            return
        if not (self._passes.count or self.compiled.asked):
            self._stop("it updates its weights by hand and calls no module, so no step begins")
        self._by_hand.follow([])
        for each in updated if self._calls else followed:
            if each.writes != {"broadcast"} and (each in updated or each.is_carried):
                self._gradients.used_by_hand(each)
                self._reached.add(each.held.id)
        for number, each in enumerate(() if self._gradients.accumulated else self._sources):
            self._tape.write(Tensor(kind="loss", step=self._step.step, of=number), each)
        self._stepped()

    def _count_step(self) -> None:
        if not self._tape.is_muted:
            self._process.steps_done = self._step.step

    def _stepped(self) -> None:
        step = self._step
        self._calls += 1
        if self._orders.redrawn:
            self._stop()
        step.batches, step.roots = self._passes.trained_on, list(self._passes.roots)
        step.called, step.reached = sorted(self._called), sorted(self._reached)
        step.dropout, step.unused = self._dropout, sorted(self._passes.unused)
        step.dropouts = (
            None if self._compiled_dropout else [*(step.dropouts or ()), *self._dropouts]
        )
        self._dropouts = []
        step.casts, step.stood_in = sorted(self.casts), sorted(self._process.stood_in)
        step.compiled, step.compiler_off = sorted(self.compiled.asked), self.compiled.is_off
        step.without_optimizer, step.undone = self._began_without_optimizer, self._undone
        step.devices = sorted({_name_of(held.tensor.device) for held in self.census.variables})
        self._count_step()
        self._tape.add(step)
        if step.step == 2:
            self._leave_out_dry_run()
        if self._first_weights:
            self._first_weights.look()
        if self._is_last:
            self._tape.values(step.step + 1, self.census.variables)
            if self._calls == self._calls_before:  # or only the next pass shows that it is over
                self._end()

    def _leave_out_dry_run(self) -> None:
        step, gradients = self._first
        backwards, passes = dry_run(gradients, self._gradients)
        if backwards and self._process.steps_done:
            for line in (each for each in gradients.losses if each.of < backwards):
                self._tape.writer.add(replace(line, dtype=""))
            step.dry = True
            step.batches = [each for each in step.batches if each > passes]
            step.dropouts = step.dropouts and [d for d in step.dropouts if d.batch > passes]
            self._tape.writer.add(step)
            self._process.began_dry = True

    def _end(self) -> None:
        """The steps are recorded. The script goes on only to show if they are its real ones."""
        assert self._first_weights
        if self._is_undone() or self._undone + self._step.step <= (self._orders.undone or 0):
            return
        if self._undone < (self._orders.undone or 0):
            self._stop("it did not undo its first steps, as it had in an earlier run")
        if self._may_undo is None:
            in_use = self.census.tensors_of(self._called)
            is_open = self._orders.undone is None and not self._undone
            self._may_undo = is_open and self._first_weights.are_kept(self._saved, in_use)
        may_be_dry = self._step.step == 1 and bool(self._gradients.cleared)
        if not (may_be_dry or (self._may_undo and self._step.step <= looking_on.MOST_STEPS)):
            self._stop()
        self._tape.is_muted = True
        if not self._looking_on:
            self._looking_on = looking_on.LookingOn(self._process.folder, self._give_up_looking)

    def _give_up_looking(self) -> None:
        is_early = self._step.step < looking_on.MOST_STEPS
        self._first[0].may_be_undone = bool(self._may_undo) and is_early
        self._stop(last_line=self._first[0])

    def _ahead(self, optimizer: Optimizer) -> None:
        """Prepare the next step now, since nothing will tell when its forward pass begins."""
        if not (self._step.step and self._is_last):
            if not self._first_weights:
                self._take_census(None)
            own = [held for held, _ in self.census.of(optimizer, self._tape)]
            self._tape.prepare(self._step.step + 1, own)
            self._round(True)

    @property
    def _orders(self) -> Orders:
        return self._process.orders

    @property
    def _may_train(self) -> bool:
        return self.census.has_optimizer or self._orders.by_hand is not False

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
        if on and not self._is_rounding and self._orders.rounds:
            self._rounding.enter_context(rounding.scope(self._orders.draw))
            self._is_rounding = True
        elif not on and not self._in_backward:
            self._rounding.close()
            self._is_rounding = False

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

    def _stop(self, problem: str = "", last_line: Step | None = None) -> NoReturn:
        self._finish(problem, last_line)
        self._process.stop()

    def _finish(self, problem: str = "", last_line: Step | None = None) -> None:
        """Once, whichever thread asks."""
        if self._looking_on:
            self._looking_on.end()
        with self._ending:
            if not self._over:
                self._over, writer = True, self._tape.writer
                self._by_hand.pause()
                if last_line:
                    writer.add(last_line)
                self._process.finish(problem)

    def _forked(self) -> None:
        """What the parent has only drafted may be a check of the model, before it forks ranks."""
        self._by_hand.follow([])
        if self._looking_on:
            self._looking_on.end()
            self._looking_on = None
        if self._tape.is_a_draft:
            self._start_over()
        self._over = self._over or bool(self._first_weights)

    def _at_exit(self) -> None:
        if self._is_the_loop():
            with self._guarded():
                self._settle()
            if self._looking_on or (self._calls and self._is_last and not self._tape.is_muted):
                self._finish()


def _settings(group: dict[str, Any]) -> dict[str, float]:
    found = {}
    for name in _SETTINGS:
        several = isinstance(value := group.get(name), tuple | list)
        for number, each in enumerate(value if several else [value]):  # type: ignore[arg-type]
            if isinstance(each, int | float | torch.Tensor) and math.isfinite(each):
                found[f"{name}[{number}]" if several else name] = float(each)
    return found


def _name_of(device: torch.device) -> str:
    host = zlib.crc32(socket.gethostname().encode())
    return "cpu" if device.type == "cpu" else f"{device}:{host:08x}"
