"""Tells a training loop's steps apart, and ends its recording.

A step begins with the first forward pass that tracks gradients. It takes in every update that comes
before the next such pass, so several optimizers, or ZeRO's calls for each group, are one. The
recording starts over if what it holds turns out to be no training.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import socket
import sys
import threading
import traceback
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from parity.core.errors import summary_of
from parity.frameworks.torch import ranks, rounding
from parity.judge.constants import MOST_INFERENCES
from parity.subjects.script.border import Moment
from parity.subjects.script.lines import Dropout, Step, Tensor
from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.looking_on import MOST_STEPS, LookingOn
from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.torch.border import Border
from parity.subjects.script.probe.torch.by_hand import ByHand, Write
from parity.subjects.script.probe.torch.census import Census
from parity.subjects.script.probe.torch.compiled import Compiled
from parity.subjects.script.probe.torch.evaluation import Evaluation
from parity.subjects.script.probe.torch.gradients import Gradients, dry_run
from parity.subjects.script.probe.torch.passes import Passes
from parity.subjects.script.probe.torch.tape import Tape
from parity.subjects.script.probe.torch.warm_up import FirstWeights

MOST_PASSES = 1024
"""In one step. A script that takes more is not going to update its weights."""
MOST_EARLY_PASSES = 64
"""With no optimizer and no backward pass yet. More are no part of a step."""
MOST_SKIPPED = 32


class Loop:
    def __init__(self, process: Process) -> None:
        self.census, self.compiled, self._process = Census(), Compiled(), process
        self.casts: set[str] = set()
        self.over = self.dropout = False
        self.stack: list[int | None] = []
        """The layers that are being called."""
        self.in_backward = 0
        self.early: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._rounding, self._is_rounding = contextlib.ExitStack(), False
        self.by_hand = ByHand(self._before_write)
        self._undone = 0
        self.has_called = self._has_had_optimizer = self._has_started_over = False
        self._is_past_border, self._schedulers = False, list[object]()
        self._going_on: LookingOn | None = None
        self.saved: set[int] = set()
        """Checksums of what the script has put in files before its first update."""
        self._ending = threading.Lock()
        self._begin_anew()
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._at_exit)

    def _begin_anew(self) -> None:
        """All that belongs to one recording."""
        self.tape = Tape(self._process)
        self.border = Border(self.tape, self._schedulers)
        self.evaluation: Evaluation | None = None
        """None until the first update, since the reference has its own weights before step 1."""
        self._first_weights: FirstWeights | None = None
        """None until the census is taken."""
        self._began_without_optimizer = self.has_optimizer_since = False
        self.looking_on: LookingOn | None = None
        self._may_undo: bool | None = None
        self.dropouts: list[Dropout] = []
        """Those since the last update."""
        self.compiled_dropout = False
        self._taken = 0
        """The steps that are over, and count."""
        self.calls = 0
        self.called: set[int] = set()
        self.reached: set[int] = set()
        self._open(0)
        self._first: tuple[Step, Gradients] = self.step, self.gradients

    def _open(self, number: int) -> None:
        self.step, self.passes = Step(step=number), Passes(self.tape, number)
        self.gradients = Gradients(self.tape, self.step, self.census.variables)
        self._calls_before, self.calls = self.calls, 0
        """The updates in the step before, and in this one."""
        self.passes_gone_back = 0
        self.sources: list[torch.Tensor] = []
        """What `torch.autograd.grad` has differentiated."""
        self.by_hand.follow([])

    def optimizer_made(self, optimizer: Optimizer) -> None:
        if not (self.census.has_optimizer or self.over):
            self.has_optimizer_since = True
            if not self._first_weights:
                self.dropouts, self.compiled_dropout = [], False
            elif self._began_without_optimizer and not self._first[1].backwards and not self.stack:
                self._start_over()
        self.census.add_optimizer(optimizer)
        self._has_had_optimizer = True
        if self._orders.bare and not self.step.step:
            with self.guarded():
                self.ahead(optimizer)

    def scheduler_made(self, scheduler: object) -> None:
        if self._orders.saves or self._orders.resumes:
            self._schedulers.append(scheduler)

    def begin(self, first: nn.Module | None) -> None:
        """A new step, unless one is under way."""
        if max(self.passes.count, self.gradients.backwards) > MOST_PASSES:
            self._stop(f"it took {MOST_PASSES:,} passes without updating its weights")
        if self._orders.infers and self.passes.count > MOST_INFERENCES:
            self.step.is_cut_short, self.passes.count = True, MOST_INFERENCES  # the last is partial
            self._end_inference()
            self._process.mark("cut")
            self._stop()
        if self.step.step and self._was_set_up(first):
            self._start_over()
        if self.step.step and not self.calls and not self._skipped_by_hand():
            return
        if self._is_undone():
            self._undone += self.step.step
            self._start_over()
        if self._leads_in and self.step.step == self._orders.after:
            self._is_past_border = True
            self._start_over()
        if self.step.step:
            self._reach(is_over=True)
            if self.evaluation:
                self.evaluation.before_a_step()
            if self.is_last:
                self._close_evaluation()
                self.end()
            self._taken += self._counts
        if self.step.step - self._taken > MOST_SKIPPED:
            self._stop(f"loss scaling skipped {MOST_SKIPPED} steps, as its gradients overflow")
        if not self._first_weights:
            self._take_census(first)
        self._open(self.step.step + 1)
        if self.step.step == 1:
            self._first = self.step, self.gradients
            self._process.begin_training()
        self.tape.prepare(self.step.step, self.census.variables)
        if self._orders.redrawn and not (self._began_without_optimizer or self._orders.has_stages):
            self._stop()  # only the first values are wanted of it

    def _was_set_up(self, first: nn.Module | None) -> bool:
        """Whether the passes so far, which began with no optimizer, came before training."""
        if not self._began_without_optimizer:
            return False
        if self._orders.infers:
            return bool(first and self.census.is_outdated(first))
        if self.has_optimizer_since:
            return bool(first or not self.passes.count)
        if not first or self.calls or self.step.step > 1:
            return False
        if self.census.is_outdated(first):
            return True
        if self.gradients.backwards:
            return False
        weights = (v for v in self.census.variables if v.role != "buffer" and not v.gathered)
        return self.passes.count >= MOST_EARLY_PASSES or any(map(self.tape.has_moved, weights))

    def _is_undone(self) -> bool:
        """A script that loses each update has a fault, so a lone step is undone only once."""
        may_be = self.step.step > 1 or not self._undone
        return bool(may_be and self._first_weights and self._first_weights.are_back())

    def _start_over(self) -> None:
        if self.looking_on:
            self.looking_on.end()
        self.by_hand.pause()
        self.round(False)
        self._process.start_over()
        self.census.forget()
        self._begin_anew()
        self._has_started_over = True

    def _skipped_by_hand(self) -> bool:
        """Ends the step, if its gradients overflowed and the script has thrown them away."""
        if self.gradients.overflow_is_thrown_away():
            self.step.skipped = True
            self.stepped()
        return self.step.skipped

    def _take_census(self, first: nn.Module | None) -> None:
        self._began_without_optimizer = not self.census.has_optimizer
        self.has_optimizer_since = False
        self.tape.is_muted = self._undone < (self._orders.undone or 0) and not self._orders.redrawn
        self.tape.is_muted |= self._leads_in or self._orders.saves
        has_a_rank = self._process.is_recording or (self._orders.given and ranks.process())
        if self._began_without_optimizer and not has_a_rank:
            self.tape.begin_draft()
        else:
            _ = self.tape.writer  # what is given depends on the rank
        if multiprocessing.parent_process():  # a forked one ends without `atexit`
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        self.casts.clear()  # `start` shows what those of the set-up did
        self.census.take(self.tape, first)
        self.border.give_weights(self.census.variables)
        self._reach(is_over=True)
        self._first_weights = FirstWeights(self.census.variables)
        layers = (self.census.layers.get(id(each)) for each in self.early)
        self.called.update(each for each in layers if each is not None)
        for layer, name, tensor in self.census.caches():
            self.tape.write(Tensor(kind="cache", step=1, of=layer, part=name), tensor)

    def _before_write(self, how: Write) -> None:
        """To a weight, by hand. A copy may be the one that undoes the update."""
        self._count_step()
        if how == "copied" and self._first_weights and self.by_hand.has_written:
            self._first_weights.look()

    def settle(self) -> None:
        """Ends the step, if the script has updated weights by itself since the backward pass."""
        self.by_hand.pause()
        followed = self.by_hand.followed
        if self.calls:  # the others are copies of what an optimizer has stepped, as under ZeRO
            updated = [each for each in followed if "computed" in each.writes]
        else:
            updated = [each for each in followed if each.writes or self.tape.has_moved(each.held)]
        if not updated:
            return
        if not (self.passes.count or self.compiled.asked):
            self._stop("it updates its weights by hand and calls no module, so no step begins")
        self.by_hand.follow([])
        for each in updated if self.calls else followed:
            if each.writes != {"broadcast"} and (each in updated or each.is_carried):
                self.gradients.used_by_hand(each)
                self.reached.add(each.held.id)
        for number, each in enumerate(() if self.gradients.accumulated else self.sources):
            self.tape.write(Tensor(kind="loss", step=self.step.step, of=number), each)
        self.stepped()

    def _count_step(self) -> None:
        if not self.tape.is_muted:
            self._process.steps_done = self.step.step

    def _reach(self, is_over: bool) -> None:
        taken = self._taken + bool(self.step.step and not self.step.skipped)
        self.border.reach(Moment(self.step.step, taken, is_over, []), self.census.variables)

    def _end_inference(self) -> None:
        self.tape.keep_draft()
        self.step.infers, self.step.dry = True, self._has_started_over
        self.stepped()

    def _close_evaluation(self) -> None:
        if self.evaluation:
            self.evaluation.close()
        self.evaluation = None

    def stepped(self) -> None:
        step = self.step
        self.calls += 1
        if self.calls == 1:
            self._close_evaluation()
            if not self.tape.is_muted:
                self.evaluation = Evaluation(self.tape, self.census, step.step, self.guarded)
        self._reach(is_over=False)
        if self._orders.redrawn:
            self._stop()
        self.passes.describe(step)
        step.tokens = self.passes.tokens
        step.called, step.reached = sorted(self.called), sorted(self.reached)
        step.dropout, step.unused = self.dropout, sorted(self.passes.unused)
        step.dropouts = None if self.compiled_dropout else [*(step.dropouts or ()), *self.dropouts]
        self.dropouts = []
        step.casts, step.stood_in = sorted(self.casts), sorted(self._process.stood_in)
        step.compiled, step.compiler_off = sorted(self.compiled.asked), self.compiled.is_off
        step.without_optimizer, step.undone = self._began_without_optimizer, self._undone
        step.devices = sorted({_name_of(held.tensor.device) for held in self.census.variables})
        self._count_step()
        self.tape.add(step)
        if step.step == 2:
            self._leave_out_dry_run()
        if self._first_weights:
            self._first_weights.look()
        if self.is_last and not step.infers:
            self.tape.values(step.step + 1, self.census.variables)
            if self._orders.goes_on:
                self._going_on = self._going_on or LookingOn(None, self._stop)
            elif self.calls == self._calls_before:  # or only the next pass shows that it is over
                self.end()

    def _leave_out_dry_run(self) -> None:
        step, gradients = self._first
        backwards, passes = dry_run(gradients, self.gradients)
        if backwards and self._process.steps_done:
            for line in (each for each in gradients.losses if each.of < backwards):
                self.tape.writer.add(replace(line, dtype=""))
            step.dry = True
            step.batches = [each for each in step.batches if each > passes]
            step.dropouts = step.dropouts and [d for d in step.dropouts if d.batch > passes]
            self.tape.writer.add(step)
            self._process.began_dry = True

    def end(self) -> None:
        """The steps are recorded. The script goes on only to show if they are its real ones."""
        assert self._first_weights
        if self._is_undone() or self._undone + self.step.step <= (self._orders.undone or 0):
            return
        if self._undone < (self._orders.undone or 0):
            self._stop("it did not undo its first steps, as it had in an earlier run")
        if self._may_undo is None:
            in_use = self.census.tensors_of(self.called)
            is_open = self._orders.undone is None and not self._undone
            self._may_undo = is_open and self._first_weights.are_kept(self.saved, in_use)
        may_be_dry = self.step.step == 1 and bool(self.gradients.cleared)
        # A first step ends as the next pass begins. In a pipeline, that needs this rank's output.
        is_awaited = self.step.step == 1 and (ranks.process() or (0, 1))[1] > 1
        if not (may_be_dry or is_awaited or (self._may_undo and self.step.step <= MOST_STEPS)):
            self._stop()
        self.tape.is_muted = True
        if not self.looking_on:
            self.looking_on = LookingOn(self._process.folder, self._give_up_looking)

    def _give_up_looking(self) -> None:
        is_early = self.step.step < MOST_STEPS
        self._first[0].may_be_undone = bool(self._may_undo) and is_early
        self._stop(last_line=self._first[0])

    def ahead(self, optimizer: Optimizer) -> None:
        """Prepare the next step now, since nothing will tell when its forward pass begins."""
        if not (self.step.step and self.is_last):
            if not self._first_weights:
                self._take_census(None)
            own = [held for held, _ in self.census.of(optimizer, self.tape)]
            self.tape.prepare(self.step.step + 1, own)
            self.round(True)

    @property
    def _counts(self) -> bool:
        return self._orders.counts_skipped or not self.step.skipped

    @property
    def is_last(self) -> bool:
        is_unrecorded = self._leads_in or self._orders.saves
        return self._counts and self._taken + 1 >= self._orders.steps and not is_unrecorded

    @property
    def _leads_in(self) -> bool:
        return bool(self._orders.after) and not self._is_past_border

    def round(self, on: bool) -> None:
        """Round each result at random, but not while the script loads its data."""
        if on and not self._is_rounding and self._orders.rounds:
            self._rounding.enter_context(rounding.scope(self._orders.draw))
            self._is_rounding = True
        elif not on and not self.in_backward:
            self._rounding.close()
            self._is_rounding = False

    def is_the_loop(self) -> bool:
        in_main = threading.current_thread() is threading.main_thread()
        ours = not (self.over or self._process.watched_by)
        return in_main and ours and torch.utils.data.get_worker_info() is None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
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
        if self.looking_on:
            self.looking_on.end()
        with self._ending:
            if not self.over:
                self.over, writer = True, self.tape.writer
                self.by_hand.pause()
                if last_line:
                    writer.add(last_line)
                self.border.close()
                self._process.finish(problem)

    def _forked(self) -> None:
        """What the parent has only drafted may be a check of the model, before it forks ranks."""
        self.by_hand.follow([])
        if self.looking_on:
            self.looking_on.end()
            self.looking_on = None
        if self._going_on:
            self._going_on.end()
        if self.tape.is_a_draft:
            self._start_over()
        self.over = self.over or bool(self._first_weights)

    def _at_exit(self) -> None:
        if not self.is_the_loop():
            return
        with self.guarded():
            self.settle()
            if self._orders.infers and self.step.step:
                self._end_inference()
            elif self.calls and not hasattr(sys, "last_value"):  # which an exception leaves
                self._reach(is_over=True)
                self._close_evaluation()
        has_ended = self.calls and self.is_last and not self.tape.is_muted
        if self.looking_on or has_ended or (self._orders.saves and self.step.step):
            self._finish()
        elif self.has_called and not (self._has_had_optimizer or self._first[1].backwards):
            self._process.mark("infers")

    @property
    def _orders(self) -> Orders:
        return self._process.orders


def _name_of(device: torch.device) -> str:
    host = zlib.crc32(socket.gethostname().encode())
    return "cpu" if device.type == "cpu" else f"{device}:{host:08x}"
