"""On a rank: a sharded module, in a training loop of ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from parity.core.arrays import identical
from parity.core.blocks import Blocks
from parity.core.errors import CaseError
from parity.core.holdings import CollectiveLog
from parity.core.keys import LOSS, REPORTED_LOSS, Key
from parity.core.pieces import Piece, Value
from parity.core.sides import Batch, Observation
from parity.core.wording import listed
from parity.frameworks.torch import fsdp_private, private
from parity.frameworks.torch.groups import from_every_rank
from parity.frameworks.torch.tensors import to_numpy
from parity.subjects.torch import layer_outputs
from parity.subjects.torch.passes import Pass
from parity.subjects.torch.ranks import OnRank
from parity.subjects.torch.sharded import dense
from parity.subjects.torch.splitting import NO_BATCH_DIMENSION


@dataclass
class _Passes:
    """Forward and backward, over every micro-batch."""

    runs: list[Pass] = field(default_factory=list)
    loss: torch.Tensor | None = None
    """None if the outputs have shapes that allow none."""
    unplaced: dict[Key, str] = field(default_factory=dict)


class ModuleCandidate(OnRank):
    def observe(self, batch: Batch) -> Observation[Value]:
        survey, sharded, settings = self._survey, self._sharded, self._settings
        recording = layer_outputs.Recording(survey, self._blocks, settings)
        shares = sharded.matched.shares()
        modules = {n: m for n, m in sharded.matched.modules().items() if shares[n] != "none"}
        with sharded.undone(), recording.of(modules):
            for blocks in self._micro_batches:
                self._pass(batch, blocks).forward(sharded.module)
        layers, left_out = recording.trace(survey.with_role("layer"), len(self._micro_batches))
        with sharded.undone():
            done = self._passes(batch, sharded.run)
            trace: dict[Key, Value] = {**layers, **self._placed_outputs(done)}
            if done.loss is not None:
                trace[LOSS] = self._share.loss(done.loss)
                trace |= sharded.gradients()
                trace |= self._share.input_gradients([run.input_gradients() for run in done.runs])
        return Observation(trace, left_out=left_out | done.unplaced)

    def step(self, batch: Batch) -> Mapping[Key, Value]:
        sharded = self._sharded
        self._unpoisoned.clear()
        loss = self._passes(batch, sharded.run).loss
        if loss is None or all(each.grad is None for each in sharded.module.parameters()):
            fsdp_private.reshard(sharded.module)
        if loss is None:
            return {}
        step = sharded.hooks.step or sharded.subject.step
        sharded.stepper.take(step, sharded.module, sharded.mesh)
        return {REPORTED_LOSS: self._share.loss(loss)}

    def output_changes(self, batch: Batch, weight: Key, rank: int, training: bool) -> bool:
        return self._matters(batch, weight, self._holder(weight, rank), torch.nan)

    def collectives(self, batch: Batch) -> CollectiveLog:
        sharded, (blocks, *_) = self._sharded, self._micro_batches
        with sharded.undone():
            usable = self._unplaced(self._pass(batch, blocks).forward(sharded.module), blocks)[1]
        with sharded.undone(), private.Recorder(sharded.matched.by_name()) as recorder:
            run = self._pass(batch, blocks).forward(sharded.module)
            if usable:
                run.backward(sharded.module, sharded.hooks, sharded.mesh)
                run.finish(sharded.module, sharded.hooks, sharded.mesh)
        return recorder.log()

    def _prepare(self, batch: Batch) -> None:
        self._unpoisoned: dict[int, list[np.ndarray]] = {}
        self._micro_batches = self._blocks.micro_batches()
        if not all(from_every_rank(bool(self._micro_batches))):
            raise CaseError("a rank's samples don't make equal micro-batches")
        hooks = self._sharded.hooks
        if hooks.gather:
            self._drop_idle_copies(batch)
        if self._survey.splits:
            with self._sharded.undone():
                done = self._passes(batch, self._sharded.run)
                if done.loss is not None:
                    gradients = [run.input_gradients() for run in done.runs]
                    self._share.settle(done.loss, gradients, bool(hooks.loss or hooks.backward))

    def _passes(self, batch: Batch, run_by: torch.nn.Module) -> _Passes:
        sharded, done, losses = self._sharded, _Passes(), []
        context = (sharded.module, sharded.hooks, sharded.mesh)
        sharded.module.zero_grad()
        for blocks in self._micro_batches:
            done.runs.append(run := self._pass(batch, blocks).forward(run_by))
            unplaced, usable = self._unplaced(run, blocks)
            done.unplaced |= unplaced
            if usable:
                losses.append(run.backward(*context, among=len(self._micro_batches)))
        if len(losses) == len(done.runs):
            run.finish(*context)
            done.loss = self._as_in_reference(LOSS, torch.stack(losses).sum() / len(losses))
        return done

    def _placed_outputs(self, done: _Passes) -> dict[Key, list[Piece]]:
        found: dict[Key, list[Piece]] = {}
        for blocks, run in zip(self._micro_batches, done.runs, strict=True):
            for key in [each for each in run.outputs if each not in done.unplaced]:
                output = self._as_in_reference(key, run.outputs[key])
                placed = layer_outputs.placed(key, output, self._survey, blocks)
                found.setdefault(key, []).extend(placed)
        return found

    def _as_in_reference(self, key: Key, tensor: torch.Tensor) -> torch.Tensor:
        return layer_outputs.as_in_reference(key, tensor, self._survey, self._settings)

    def _unplaced(self, run: Pass, blocks: Blocks) -> tuple[dict[Key, str], bool]:
        """The outputs that can't be judged, with the reason, and whether a loss can be computed."""
        survey, outputs = self._survey, run.outputs
        expected = survey.with_role("output")
        reasons = {
            k: NO_BATCH_DIMENSION for k in expected if survey.splits and k not in survey.layouts
        }
        mine = [
            key
            for key in {*expected, *outputs} - reasons.keys()
            if key not in outputs or layer_outputs.fit(key, outputs[key], survey, blocks) is None
        ]
        odd = {key for each in from_every_rank(mine) for key in each}
        if self._sharded.hooks.loss:  # it may take shards
            plain = [
                k
                for k in odd & outputs.keys()
                if k in expected and not isinstance(outputs[k], DTensor)
            ]
            return reasons | dict.fromkeys(plain, layer_outputs.LOCAL_SHARD), True
        return reasons, not odd

    def outputs(self, batch: Batch) -> list[np.ndarray]:
        """As this rank has them."""
        with self._sharded.undone():
            runs = [self._pass(batch, b).forward(self._sharded.run) for b in self._micro_batches]
            return [to_numpy(each) for run in runs for each in run.outputs.values()]

    def _matters(self, batch: Batch, weight: Key, rank: int, change: float) -> bool:
        """Whether this rank's outputs move when that rank's part of the weight does."""
        mark = hash(tuple(each.tobytes() for each in batch.values()))
        if mark not in self._unpoisoned:
            self._unpoisoned[mark] = self.outputs(batch)
        with self._sharded.changed(weight, rank, change):
            return not all(map(identical, self._unpoisoned[mark], self.outputs(batch)))

    def _drop_idle_copies(self, batch: Batch) -> None:
        """A bias that only rank 0 adds is dead weight on the others, and free to go stale."""
        with self._sharded.undone():
            self._passes(batch, self._sharded.module)
            used = from_every_rank(
                {
                    key: each.grad is not None and bool(dense(each.grad).any())
                    for key, each in self._sharded.matched.parameters().items()
                    if not isinstance(each, DTensor) and each.shape == self._survey.shapes[key]
                }
            )
        dropped = []
        for key in self._survey.weights:
            holders = self._sharded.matched.holders[key.name]
            if all(key in used[r] for r in holders) and any(used[r][key] for r in holders):
                for rank in [each for each in holders if not used[each][key]]:
                    if not any(from_every_rank(self._matters(batch, key, rank, 1.0))):
                        holders.remove(rank)
                        dropped.append(f"{key.name} on rank {rank}")
        if dropped:
            self._sharded.remarks.notes.append(
                f"Left out {listed(dropped)}: that copy has no gradient and changes no output."
            )
