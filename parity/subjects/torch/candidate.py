"""On a rank: the subject's module after `parallelize`."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from parity.core.arrays import identical
from parity.core.blocks import Blocks
from parity.core.errors import CaseError
from parity.core.holdings import CollectiveLog, Held
from parity.core.jobs import Job
from parity.core.keys import LOSS, Key
from parity.core.mesh import Mesh
from parity.core.pieces import Value
from parity.core.sides import Batch, Observation, Remarks
from parity.core.wording import listed
from parity.frameworks.torch import private
from parity.frameworks.torch.groups import from_every_rank, yield_to_computation
from parity.frameworks.torch.tensors import to_numpy
from parity.loop.loading import build_subject
from parity.subjects.torch import TorchModule, checkpoints, layer_outputs, optimizers, remarks
from parity.subjects.torch.hooks import read_hooks
from parity.subjects.torch.matching import Matched
from parity.subjects.torch.passes import Pass, Settings, buffers_kept, default_dtype, local
from parity.subjects.torch.reference import assign, take_step
from parity.subjects.torch.shards import Shards
from parity.subjects.torch.sharing import Share
from parity.subjects.torch.splitting import NO_BATCH_DIMENSION
from parity.subjects.torch.start import Start
from parity.subjects.torch.survey import Survey


class ModuleCandidate:
    def __init__(
        self, job: Job, mesh: Mesh, settings: Settings, survey: Survey, start: Start, batch: Batch
    ) -> None:
        subject = build_subject(job)
        assert isinstance(subject, TorchModule)
        self._subject = replace(subject, module=None)  # so that the whole module can be freed
        self._settings, self._survey = settings, survey
        self._hooks = hooks = read_hooks(subject.hooks)
        self._unpoisoned: dict[int, dict[Key, np.ndarray]] = {}
        self._mesh = init_device_mesh("cpu", mesh.shape, mesh_dim_names=mesh.names or None)
        start.apply(subject.module)  # `parallelize` may read the original too
        module = copy.deepcopy(subject.module)
        if settings.dtype == "float64":
            assign(module.double(), start.in_float64)
        torch.manual_seed(settings.seed)
        with warnings.catch_warnings(record=True) as warned, default_dtype(settings):
            warnings.simplefilter("always")
            returned = subject.parallelize(module, self._mesh)
        yield_to_computation()
        self._module = module if returned is None else returned
        if not isinstance(self._module, torch.nn.Module):
            raise CaseError(f"parallelize returned {type(returned).__name__}, not a module")

        self._blocks = blocks = Blocks(survey.splits, mesh, dist.get_rank())
        self._share = Share(survey, blocks, batch)
        self._matched = matched = Matched(self._module, survey)
        peers = [r for r in range(mesh.size) if replace(blocks, rank=r).term() == blocks.term()]
        self._shards = Shards(survey, matched.holders, hooks.gather, peers)
        # A parameter that can't be matched is named now, before it makes a pass raise.
        self._shards.pieces(
            {k: p for k, p in matched.parameters().items() if not isinstance(p, DTensor)}
        )
        survey.set_modes(self._module, matched.modules())
        self._run = torch.compile(self._module) if settings.compiled else self._module
        recipe = hooks.optimizer or subject.optimizer or settings.optimizer
        self._optimizer = optimizers.build(
            recipe, self._module, matched.by_name(), subject.module, settings.rate
        )
        self._remarks = remarks.on_setup(subject, survey, mesh, self._module, matched, warned)
        if hooks.gather:
            self._drop_idle_copies(batch)
        if survey.splits:
            with self._undone():
                run, loss = self._whole_pass(batch, self._run)
                if loss is not None:
                    self._share.settle(
                        loss, run.input_gradients(), bool(hooks.loss or hooks.backward)
                    )

    def state(self) -> Mapping[Key, Value]:
        return self._shards.pieces(
            self._matched.parameters() | self._matched.buffers() | self._slots()
        )

    def observe(self, batch: Batch) -> Observation[Value]:
        survey, blocks = self._survey, self._blocks
        with self._undone():
            layers, left_out = layer_outputs.capture(
                self._matched.modules(),
                lambda: self._pass(batch).forward(self._module),
                survey,
                blocks,
                self._settings.dtype,
            )
        with self._undone():
            run = self._pass(batch).forward(self._run)
            unplaced, usable = self._unplaced_outputs(run)
            loss = run.backward(self._module, self._hooks, self._mesh) if usable else None
            trace: dict[Key, Value] = {**layers}
            for key, output in run.outputs.items():
                if key not in unplaced:
                    trace[key] = layer_outputs.placed(key, output, survey, blocks)
            if loss is not None:
                trace[LOSS] = self._share.loss(loss)
                trace |= self._gradients()
                trace |= self._share.input_gradients(run.input_gradients())
        return Observation(trace, left_out=left_out | unplaced)

    def step(self, batch: Batch) -> Mapping[Key, Value]:
        self._unpoisoned.clear()
        loss = self._whole_pass(batch, self._run)[1]
        if loss is None or all(each.grad is None for each in self._module.parameters()):
            self._reshard()
        if loss is None:
            return {}
        take_step(self._hooks.step or self._subject.step, self._module, self._optimizer, self._mesh)
        return {LOSS: self._share.loss(loss)}

    def outputs(self, batch: Batch) -> dict[Key, np.ndarray]:
        """As this rank has them."""
        with self._undone():
            outputs = self._pass(batch).forward(self._run).outputs
            return {key: to_numpy(each) for key, each in outputs.items()}

    def holdings(self) -> list[Held]:
        survey, parameters, slots = self._survey, self._matched.parameters(), self._slots()
        modules, holdings = self._matched.modules(), {}
        for key in survey.parameters.values():
            shape, parameter = survey.shapes[key], parameters.get(key)
            here = (0,) * len(shape) if parameter is None else tuple(local(parameter).shape)
            holdings[key] = Held(key, shape, [here], self._declared(key.name, parameter, modules))
        ndims = from_every_rank({key: each.ndim for key, each in slots.items()})
        for key, ndim in {key: ndim for each in ndims for key, ndim in each.items()}.items():
            if (whole := survey.shape_of(key, ndim)) is not None:
                weight = holdings[survey.parameters[key.weight]]
                like = weight.local_shapes if whole == weight.shape else [whole]
                holdings[key] = Held(
                    key, whole, [tuple(local(slots[key]).shape)] if key in slots else like
                )
        return list(holdings.values())

    def output_changes(self, batch: Batch, weight: Key, rank: int, training: bool) -> bool:
        holders = self._matched.holders[weight.name]
        return self._matters(batch, weight, rank if rank in holders else holders[0], torch.nan)

    def collectives(self, batch: Batch) -> CollectiveLog:
        with self._undone():
            usable = self._unplaced_outputs(self._pass(batch).forward(self._module))[1]
        with self._undone(), private.Recorder(self._matched.by_name()) as recorder:
            run = self._pass(batch).forward(self._module)
            if usable:
                run.backward(self._module, self._hooks, self._mesh)
        return recorder.log()

    def remarks(self) -> Remarks:
        return self._remarks

    def save(self, folder: Path) -> None:
        checkpoints.save(self._hooks, self._module, self._optimizer, self._mesh, folder)

    def restore(self, folder: Path) -> None:
        self._unpoisoned.clear()
        checkpoints.restore(self._hooks, self._module, self._optimizer, self._mesh, folder)

    def _pass(self, batch: Batch) -> Pass:
        block = self._blocks.take(batch, self._survey.batch_layouts)
        return Pass(self._subject, self._settings, block, self._share.of_outputs())

    def _whole_pass(
        self, batch: Batch, module: torch.nn.Module
    ) -> tuple[Pass, torch.Tensor | None]:
        """Forward and backward. The loss is None if the outputs have shapes that allow none."""
        run = self._pass(batch).forward(module)
        usable = self._unplaced_outputs(run)[1]
        return run, run.backward(self._module, self._hooks, self._mesh) if usable else None

    def _slots(self) -> dict[Key, torch.Tensor]:
        slots = optimizers.slots_of(self._optimizer, self._matched.parameters())
        return {key: torch.as_tensor(each) for key, each in slots.items()}

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        with buffers_kept(self._module):
            yield
        self._reshard()
        self._module.zero_grad()

    def _reshard(self) -> None:
        for each in self._module.modules():
            if isinstance(each, FSDPModule):
                each.reshard()  # after a forward pass alone, its parameters are still gathered

    def _unplaced_outputs(self, run: Pass) -> tuple[dict[Key, str], bool]:
        """The outputs that can't be judged, with the reason, and whether a loss can be computed."""
        survey, outputs = self._survey, run.outputs
        expected = survey.with_role("output")
        reasons = {
            k: NO_BATCH_DIMENSION for k in expected if survey.splits and k not in survey.layouts
        }
        mine = [
            key
            for key in {*expected, *outputs} - reasons.keys()
            if key not in outputs
            or layer_outputs.fit(key, outputs[key], survey, self._blocks) is None
        ]
        odd = {key for each in from_every_rank(mine) for key in each}
        if self._hooks.loss:  # it may take shards
            plain = [
                k
                for k in odd & outputs.keys()
                if k in expected and not isinstance(outputs[k], DTensor)
            ]
            return reasons | dict.fromkeys(plain, layer_outputs.LOCAL_SHARD), True
        return reasons, not odd

    def _gradients(self) -> dict[Key, Value]:
        weights = {k: p for k, p in self._matched.parameters().items() if k.role == "weight"}
        gradients = {k.gradient: _dense(p.grad) for k, p in weights.items() if p.grad is not None}
        missed = {
            key for each in from_every_rank(list(gradients)) for key in each
        } - gradients.keys()
        for key, weight in weights.items():
            if key.gradient in missed and local(weight).shape != self._survey.shapes[key]:
                gradients[key.gradient] = torch.zeros_like(weight)  # a shard that this batch missed
        found = self._shards.pieces(gradients)
        return {key.gradient: found.get(key.gradient) for key in self._survey.weights}

    def _declared(
        self, name: str, parameter: torch.Tensor | None, modules: Mapping[str, torch.nn.Module]
    ) -> Literal["split", "gathered"] | None:
        owner = name
        while owner and _is_cut_by_fsdp(parameter):
            owner = owner.rpartition(".")[0]
            if isinstance(modules.get(owner), FSDPModule):
                return "gathered"
        return "split" if remarks.meant_split(self._subject, name) else None

    def _matters(self, batch: Batch, weight: Key, rank: int, change: float) -> bool:
        """Whether this rank's outputs move when that rank's part of the weight does."""
        mark = hash(tuple(each.tobytes() for each in batch.values()))
        if mark not in self._unpoisoned:
            self._unpoisoned[mark] = self.outputs(batch)
        before = self._unpoisoned[mark]
        part = (
            local(self._matched.parameters()[weight]) if rank == dist.get_rank() else torch.ones(0)
        )
        kept = part.clone()
        part.add_(change)
        after = self.outputs(batch)
        part.copy_(kept)
        return not all(identical(before[key], after[key]) for key in before)

    def _drop_idle_copies(self, batch: Batch) -> None:
        """A bias that only rank 0 adds is dead weight on the others, and free to go stale."""
        with self._undone():
            self._whole_pass(batch, self._module)
            used = from_every_rank(
                {
                    key: each.grad is not None and bool(_dense(each.grad).any())
                    for key, each in self._matched.parameters().items()
                    if not isinstance(each, DTensor) and each.shape == self._survey.shapes[key]
                }
            )
        dropped = []
        for key in self._survey.weights:
            holders = self._matched.holders[key.name]
            if all(key in used[r] for r in holders) and any(used[r][key] for r in holders):
                for rank in [each for each in holders if not used[each][key]]:
                    if not any(from_every_rank(self._matters(batch, key, rank, 1.0))):
                        holders.remove(rank)
                        dropped.append(f"{key.name} on rank {rank}")
        if dropped:
            self._remarks.notes.append(
                f"Left out {listed(dropped)}: that copy has no gradient and changes no output."
            )


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _is_cut_by_fsdp(parameter: torch.Tensor | None) -> bool:
    """FSDP's axis is the first that shards: after HSDP's, and before those of tensor parallelism.

    Along an axis of one rank, it has nothing to gather.
    """
    if not isinstance(parameter, DTensor):
        return False
    axes = [axis for axis, each in enumerate(parameter.placements) if hasattr(each, "dim")]
    return bool(axes) and parameter.device_mesh.size(axes[0]) > 1
