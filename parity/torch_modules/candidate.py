"""On a rank: the subject's module after `parallelize`."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from parity.backends import torch_private
from parity.backends.torch import to_numpy
from parity.errors import CaseError
from parity.jobs import Job
from parity.judge.placement import CollectiveLog, Held
from parity.judge.verdict import listed
from parity.running.loading import build_subject
from parity.running.sides import Arrays, Batch, Observation, State
from parity.torch_modules import checkpoints, layer_outputs, optimizers, remarks
from parity.torch_modules.hooks import read_hooks
from parity.torch_modules.passes import Pass, Settings, buffers_kept, default_dtype, local
from parity.torch_modules.reference import take_step
from parity.torch_modules.shards import Shards, from_every_rank, weight_of
from parity.torch_modules.start import Start
from parity.torch_modules.survey import Survey
from parity.trace import Key, Trace


class ModuleCandidate:
    def __init__(
        self, job: Job, settings: Settings, survey: Survey, start: Start, batch: Batch
    ) -> None:
        subject: Any = build_subject(job)
        self._subject = replace(subject, module=None)  # so that the whole module can be freed
        self._settings, self._survey = settings, survey
        self._hooks = read_hooks(subject.hooks)
        self._unpoisoned: dict[int, Arrays] = {}
        self._mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        start.apply(subject.module)  # `parallelize` may read the original too
        module = copy.deepcopy(subject.module)
        if settings.dtype == "float64":
            module.double()
        torch.manual_seed(settings.seed)
        with warnings.catch_warnings(record=True) as warned, default_dtype(settings):
            warnings.simplefilter("always")
            returned = subject.parallelize(module, self._mesh)
        self._module = module if returned is None else returned
        if not isinstance(self._module, torch.nn.Module):
            raise CaseError(f"parallelize returned {type(returned).__name__}, not a module")

        self._shards = Shards(self._module, survey, self._hooks.gather)
        # A parameter that can't be matched is named now, before it makes a pass raise.
        parameters = self._shards.parameters().items()
        self._shards.whole({n: each for n, each in parameters if not isinstance(each, DTensor)})
        survey.set_modes(self._module, self._shards.modules())
        self._run = torch.compile(self._module) if settings.compiled else self._module
        recipe = self._hooks.optimizer or subject.optimizer or settings.optimizer
        self._optimizer = optimizers.build(
            recipe, self._module, self._shards.parameters(), subject.module, settings.rate
        )
        self._problems, self._notes = remarks.on_plan(subject, survey, warned)
        for alias in self._shards.untied():
            self._notes.append(
                f"{alias} is tied to {survey.aliases[alias]} in the reference, but is a parameter "
                "of its own in the sharded module."
            )
        if self._hooks.gather:
            self._drop_idle_copies(batch)

    def state(self) -> State:
        survey = self._survey
        tensors = self._shards.parameters() | self._shards.buffers() | self._slots()
        found = self._shards.whole(tensors)
        arrays = {name: each for name, each in found.items() if each is not None}
        return State(
            {name: arrays[name] for name in survey.weights},
            {name: arrays[name] for name in [*survey.frozen, *survey.buffers] if name in arrays},
            {name: each for name, each in arrays.items() if ":" in name},
        )

    def observe(self, batch: Batch) -> Observation:
        with self._undone():
            trace, left_out = layer_outputs.capture(
                self._shards.modules(),
                lambda: self._pass(batch).forward(self._module),
                self._survey,
                self._settings.dtype,
            )
        with self._undone():
            run = self._pass(batch).forward(self._run)
            shards, usable = self._local_outputs(run)
            loss = run.backward(self._module, self._hooks, self._mesh) if usable else None
            left_out |= dict.fromkeys(shards, layer_outputs.LOCAL_SHARD)
            for name, output in run.outputs.items():
                if name not in shards:
                    trace[Key("forward", name)] = to_numpy(output)
            if loss is not None:
                trace[Key("loss", "loss")] = to_numpy(loss)
                trace |= self._gradients(run)
        return Observation(trace, left_out=left_out)

    def step(self, batch: Batch) -> Trace:
        self._unpoisoned.clear()
        run = self._pass(batch).forward(self._run)
        if not self._local_outputs(run)[1]:
            return {}
        loss = run.backward(self._module, self._hooks, self._mesh)
        step = self._hooks.step or self._subject.step
        take_step(step, self._module, self._optimizer, self._mesh)
        return {Key("loss", "loss"): to_numpy(loss)}

    def outputs(self, batch: Batch) -> Arrays:
        """As this rank has them."""
        with self._undone():
            outputs = self._pass(batch).forward(self._run).outputs
            return {name: to_numpy(each) for name, each in outputs.items()}

    def holdings(self) -> list[Held]:
        survey, parameters, slots = self._survey, self._shards.parameters(), self._slots()
        holdings = {}
        for name, shape in survey.parameters.items():
            here = tuple(local(parameters[name]).shape) if name in parameters else (0,) * len(shape)
            holdings[name] = Held(name, shape, [here], self._declared(name))
        ndims = from_every_rank({name: each.ndim for name, each in slots.items()})
        for name, ndim in {name: ndim for each in ndims for name, ndim in each.items()}.items():
            if (whole_shape := survey.shape_of(name, ndim)) is not None:
                weight = holdings[weight_of(name)]
                like = weight.local_shapes if whole_shape == weight.shape else [whole_shape]
                shapes = [tuple(local(slots[name]).shape)] if name in slots else like
                holdings[name] = Held(name, whole_shape, shapes, slot_of=weight.name)
        return list(holdings.values())

    def output_changes(self, batch: Batch, weight: str, rank: int, training: bool) -> bool:
        holders = self._shards.holders[weight]
        return self._matters(batch, weight, rank if rank in holders else holders[0], torch.nan)

    def collectives(self, batch: Batch) -> CollectiveLog:
        with self._undone():
            usable = self._local_outputs(self._pass(batch).forward(self._module))[1]
        with self._undone(), torch_private.collective_log(self._shards.parameters()) as logger:
            run = self._pass(batch).forward(self._module)
            if usable:
                run.backward(self._module, self._hooks, self._mesh)
        return logger.log()

    def remarks(self) -> tuple[list[str], list[str]]:
        return self._problems, self._notes

    def copies(self) -> dict[str, list[np.ndarray]]:
        tensors = self._shards.parameters() | self._shards.buffers() | self._slots()
        return {
            name: [to_numpy(local(each))]
            for name, each in tensors.items()
            if self._shards.holds(name) and _is_copy(each, self._survey.shape_of(name, each.ndim))
        }

    def save(self, folder: Path) -> None:
        checkpoints.save(self._hooks, self._module, self._optimizer, self._mesh, folder)

    def restore(self, folder: Path) -> None:
        self._unpoisoned.clear()
        checkpoints.restore(self._hooks, self._module, self._optimizer, self._mesh, folder)

    def _pass(self, batch: Batch) -> Pass:
        return Pass(self._subject, self._settings, batch)

    def _slots(self) -> dict[str, Any]:
        slots = optimizers.slots_of(self._optimizer, self._shards.parameters())
        return {name: torch.as_tensor(each) for name, each in slots.items()}

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        with buffers_kept(self._module):
            yield
        for each in self._module.modules():
            if isinstance(each, FSDPModule):
                each.reshard()  # after a forward pass alone, its parameters are still gathered
        self._module.zero_grad()

    def _local_outputs(self, run: Pass) -> tuple[list[str], bool]:
        """The outputs that are shards for the loss hook, and whether a loss can be computed."""
        expected = self._survey.outputs
        mine = [
            name
            for name in {**expected, **run.outputs}
            if name not in run.outputs or run.outputs[name].shape != expected.get(name)
        ]
        odd = dict.fromkeys(name for each in from_every_rank(mine) for name in each)
        if not self._hooks.loss:
            return [], not odd
        plain = [name for name, each in run.outputs.items() if not isinstance(each, DTensor)]
        return [name for name in odd if name in plain and name in expected], True

    def _gradients(self, run: Pass) -> Trace:
        weights = self._survey.weights
        parameters = {n: each for n, each in self._shards.parameters().items() if n in weights}
        gradients = {n: _dense(p.grad) for n, p in parameters.items() if p.grad is not None}
        anywhere = {name for each in from_every_rank(list(gradients)) for name in each}
        for name, parameter in parameters.items():
            if name in anywhere - gradients.keys() and not _is_copy(parameter, weights[name]):
                gradients[name] = torch.zeros_like(parameter)  # a shard that this batch missed
        found = self._shards.whole(gradients | run.input_gradients())
        names = [*weights, *run.input_gradients()]
        return {Key("gradient", name): found.get(name) for name in names}

    def _declared(self, name: str) -> Literal["split", "gathered"] | None:
        modules, owner = self._shards.modules(), name
        while owner:
            owner = owner.rpartition(".")[0]
            if isinstance(modules.get(owner), FSDPModule):
                return "gathered" if isinstance(self._shards.parameters()[name], DTensor) else None
        return "split" if remarks.meant_split(self._subject, name) else None

    def _matters(self, batch: Batch, weight: str, rank: int, change: float) -> bool:
        """Whether this rank's outputs move when that rank's part of the weight does."""
        key = hash(tuple(each.tobytes() for each in batch.values()))
        if key not in self._unpoisoned:
            self._unpoisoned[key] = self.outputs(batch)
        before = self._unpoisoned[key]
        part = (
            local(self._shards.parameters()[weight]) if rank == dist.get_rank() else torch.ones(0)
        )
        kept = part.clone()
        part.add_(change)
        after = self.outputs(batch)
        part.copy_(kept)
        return any(before[name].tobytes() != after[name].tobytes() for name in before)

    def _drop_idle_copies(self, batch: Batch) -> None:
        """A bias that only rank 0 adds is dead weight on the others, and free to go stale."""
        with self._undone():
            run = self._pass(batch).forward(self._module)
            if self._local_outputs(run)[1]:
                run.backward(self._module, self._hooks, self._mesh)
            used = from_every_rank(
                {
                    name: each.grad is not None and bool(_dense(each.grad).any())
                    for name, each in self._shards.parameters().items()
                    if not isinstance(each, DTensor)
                    and each.shape == self._survey.weights.get(name)
                }
            )
        dropped = []
        for name, holders in self._shards.holders.items():
            if all(name in used[r] for r in holders) and any(used[r][name] for r in holders):
                for rank in [each for each in holders if not used[each][name]]:
                    if not any(from_every_rank(self._matters(batch, name, rank, 1.0))):
                        holders.remove(rank)
                        dropped.append(f"{name} on rank {rank}")
        if dropped:
            self._notes.append(
                f"Left out {listed(dropped)}: that copy has no gradient and changes no output."
            )


def _dense(gradient: Any) -> Any:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _is_copy(tensor: Any, shape: tuple[int, ...] | None) -> bool:
    if isinstance(tensor, DTensor):
        return all(each.is_replicate() for each in tensor.placements)
    return bool(tensor.shape == shape)
