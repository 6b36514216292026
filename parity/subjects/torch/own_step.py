"""On a rank: a sharded module whose whole training step is the user's `train_step`.

Such a step can't be taken apart or undone. So it is watched while it really runs, and whatever runs
before the first is a rehearsal, after which the module is built again.
"""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch

from parity.core.errors import CaseError
from parity.core.holdings import CollectiveLog
from parity.core.keys import LOSS, REPORTED_LOSS, Key
from parity.core.pieces import Value
from parity.core.sides import Batch, Observation
from parity.frameworks.torch import private, process
from parity.frameworks.torch.groups import from_every_rank
from parity.frameworks.torch.tensors import gathered, local
from parity.subjects.torch import layer_outputs
from parity.subjects.torch.hooks import call
from parity.subjects.torch.passes import casting, input_key
from parity.subjects.torch.ranks import OnRank
from parity.subjects.torch.sharded import Sharded, dense
from parity.subjects.torch.stepping import intercepted


class OwnStepCandidate(OnRank):
    _rehearsed = False
    _reported: dict[Key, Value] | None = None
    """Of a step that `observe` has taken."""

    def observe(self, batch: Batch) -> Observation[Value]:
        sharded, survey = self._fresh(), self._survey
        recording = layer_outputs.Recording(survey, self._blocks, self._settings)
        # A container with one stage's layers returns something else than the reference's does.
        shares = sharded.matched.shares()
        modules = {n: m for n, m in sharded.matched.modules().items() if shares[n] == "all"}
        gradients: dict[Key, Value] = {}
        with recording.of(modules, modules.get("")):
            loss = self._train(batch, lambda: gradients.update(sharded.gradients()))
        forward, left_out = recording.trace(
            [*survey.with_role("layer"), *survey.with_role("output")], None
        )
        if "" not in modules:
            why = "no rank has all of the module, so train_step shows only its layers' outputs"
            left_out |= dict.fromkeys(left_out.keys() & survey.with_role("output"), why)
        self._reported = self._loss_trace(loss)
        if not self._reported:
            left_out[LOSS] = left_out[REPORTED_LOSS] = "train_step returns None on every rank"
        inputs = map(input_key, self._settings.float_inputs)
        left_out |= dict.fromkeys(inputs, "train_step shows no gradient of an input")
        return Observation({**forward, **self._reported, **gradients}, left_out=left_out)

    def step(self, batch: Batch) -> Mapping[Key, Value]:
        reported, self._reported = self._reported, None
        if reported is None:
            self._fresh()
            reported = self._loss_trace(self._train(batch))
        return {REPORTED_LOSS: reported[LOSS]} if reported else {}

    def output_changes(self, batch: Batch, weight: Key, rank: int, training: bool) -> bool:
        sharded, seen = self._sharded, []

        def look() -> None:
            gradients = [each.grad for each in sharded.module.parameters() if each.grad is not None]
            seen.append(any(local(dense(each)).isnan().any() for each in gradients))

        with sharded.changed(weight, self._holder(weight, rank), torch.nan):
            loss = self._rehearse(batch, look)
        skipped = not seen  # as by a check for overflow
        return skipped or any(seen) or (loss is not None and bool(loss.isnan()))

    def collectives(self, batch: Batch) -> CollectiveLog:
        recorder = private.Recorder(self._sharded.matched.by_name())
        logs: list[CollectiveLog] = []
        with recorder:  # what follows the optimizer's step, such as ZeRO's broadcast, is left out
            self._rehearse(batch, lambda: logs.append(recorder.log()))
        return logs[0] if logs else recorder.log()

    def _prepare(self, batch: Batch) -> None:
        if any(split.axes for split in self._survey.splits):
            self._share.settle(self._rehearse(batch), [], own_backward=False)

    def _fresh(self) -> Sharded:
        if self._rehearsed:
            self._sharded, self._rehearsed = self._build(), False
        return self._sharded

    def _rehearse(
        self, batch: Batch, on_entry: Callable[[], object] = lambda: None
    ) -> torch.Tensor | None:
        """The step, with an optimizer that does nothing."""
        self._rehearsed, sharded = True, self._sharded
        with sharded.undone(), intercepted(sharded.stepper.optimizer, lambda _: on_entry()):
            return self._call(batch)

    def _train(
        self, batch: Batch, on_entry: Callable[[], object] = lambda: None
    ) -> torch.Tensor | None:
        stepper, entries = self._sharded.stepper, []

        def enter(step: Callable[[], Any]) -> Any:
            entries.append(True)
            if len(entries) > 1:
                raise CaseError("train_step must call optimizer.step() once, and called it again")
            with casting(self._settings, autocast=False):
                on_entry()
                return step()

        with intercepted(stepper.optimizer, enter):
            loss = self._call(batch)
        if not entries:
            raise CaseError("train_step did not call step() on the optimizer that it was given")
        stepper.taken_by(self._sharded.hooks.train_step)
        return loss

    def _call(self, batch: Batch) -> torch.Tensor | None:
        sharded, run = self._sharded, self._pass(batch, self._blocks)
        assert sharded.hooks.train_step
        for each in run.tensors.values():
            each.requires_grad_(False)  # micro-batches would share a graph
        offers = {"inputs": run.inputs(), "target": run.target(), "mesh": sharded.mesh}
        offers |= {"scheduler": sharded.stepper.scheduler, "accumulate": self._settings.accumulate}
        process.seed(self._settings.seed)
        with casting(self._settings, not self._settings.casts_itself):
            step, optimizer = sharded.hooks.train_step, sharded.stepper.optimizer
            loss = call(step, module=sharded.run, optimizer=optimizer, **offers)
        return None if loss is None else self._as_loss(loss)

    def _as_loss(self, loss: object) -> torch.Tensor:
        dtype = getattr(
            torch, "float64" if self._settings.dtype == "float64" else self._survey.loss_dtype
        )
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            return gathered(loss.detach()).reshape(()).to(dtype)
        if isinstance(loss, Real):
            return torch.tensor(float(loss), dtype=dtype)
        found = f"shape {tuple(loss.shape)}" if hasattr(loss, "shape") else type(loss).__name__
        raise CaseError(f"train_step must return this rank's loss or None, not {found}")

    def _loss_trace(self, loss: torch.Tensor | None) -> dict[Key, Value]:
        return {LOSS: self._share.loss(loss)} if any(from_every_rank(loss is not None)) else {}
