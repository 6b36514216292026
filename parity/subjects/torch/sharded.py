"""On a rank: the subject's module after `parallelize`, with its optimizer, and how it is stored."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from parity.core.blocks import Blocks, Shape
from parity.core.errors import CaseError
from parity.core.holdings import Holding
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.pieces import Value
from parity.frameworks.torch import fsdp_private
from parity.frameworks.torch.groups import from_every_rank, yield_to_computation
from parity.loop.loading import build_subject
from parity.subjects.torch import TorchModule, optimizers, remarks
from parity.subjects.torch.hooks import call, read_hooks
from parity.subjects.torch.matching import Matched
from parity.subjects.torch.passes import Settings, buffers_kept, default_dtype
from parity.subjects.torch.shards import Shards
from parity.subjects.torch.start import Start
from parity.subjects.torch.stepping import Stepper
from parity.subjects.torch.survey import Survey


class Sharded:
    """Building it, and each method that returns something, is a collective."""

    def __init__(
        self,
        job: Job,
        mesh: DeviceMesh,
        blocks: Blocks,
        settings: Settings,
        survey: Survey,
        start: Start,
    ) -> None:
        subject = build_subject(job)
        assert isinstance(subject, TorchModule)
        self.subject = replace(subject, module=None)  # so that the whole module can be freed
        self.hooks = hooks = read_hooks(subject.hooks)
        self.mesh, self.survey = mesh, survey
        module = start.copy_of(subject.module, settings.dtype == "float64").to(job.device)
        torch.manual_seed(settings.seed)
        with warnings.catch_warnings(record=True) as warned, default_dtype(settings):
            warnings.simplefilter("always")
            returned = subject.parallelize(module, mesh)
        yield_to_computation()
        self.module = module if returned is None else returned
        if not isinstance(self.module, torch.nn.Module):
            raise CaseError(f"parallelize returned {type(returned).__name__}, not a module")

        rename = (lambda name: call(own, name=name, mesh=mesh)) if (own := hooks.rename) else None
        self.matched = matched = Matched(self.module, survey, rename)
        ranks = range(blocks.mesh.size)
        peers = [rank for rank in ranks if replace(blocks, rank=rank).term() == blocks.term()]
        self._shards = Shards(survey, matched, hooks.gather, peers)
        # A parameter that can't be matched is named now, before it makes a pass raise.
        self._shards.pieces(
            {k: p for k, p in matched.parameters().items() if not isinstance(p, DTensor)}
        )
        survey.set_modes(self.module, matched.modules())
        self.run = torch.compile(self.module) if settings.compiled else self.module
        recipe = hooks.optimizer or subject.optimizer or settings.optimizer
        optimizer = optimizers.build(
            recipe, self.module, matched.by_name(), subject.module, settings.rate
        )
        self.stepper = Stepper(optimizer, subject.scheduler)
        self.kept = optimizers.owned(optimizer, matched.parameters())
        """The weights whose slots this rank keeps."""
        self._shards.keepers = keepers = self._keepers()
        parameters = matched.parameters()
        is_whole = all(
            self._local_shape(key, parameters) == survey.shapes[key] for key in survey.weights
        )
        self.remarks = remarks.on_setup(
            subject, survey, blocks.mesh, self.module, matched, warned, keepers, is_whole
        )

    def state(self) -> Mapping[Key, Value]:
        parameters = self.matched.parameters()
        found = self._shards.pieces(parameters | self.matched.buffers() | self.slots())
        return found | self._schedule_state(parameters)

    def slots(self) -> dict[Key, torch.Tensor]:
        if self.remarks.hides_slots:
            return {}
        slots = optimizers.slots_of(self.stepper.optimizer, self.matched.parameters())
        return {key: torch.as_tensor(each) for key, each in slots.items()}

    def gradients(self) -> dict[Key, Value]:
        weights = {k: p for k, p in self.matched.parameters().items() if k.role == "weight"}
        gradients = {k.gradient: dense(p.grad) for k, p in weights.items() if p.grad is not None}
        anywhere = {key for each in from_every_rank(list(gradients)) for key in each}
        for key, weight in weights.items():
            missed = key.gradient in anywhere and key.gradient not in gradients
            if missed and self._local_shape(key, weights) != self.survey.shapes[key]:
                gradients[key.gradient] = torch.zeros_like(weight)  # a shard that this batch missed
        found = self._shards.pieces(gradients)
        return {key.gradient: found.get(key.gradient) for key in self.survey.weights}

    def holdings(self) -> list[Holding]:
        survey, parameters, slots = self.survey, self.matched.parameters(), self.slots()
        modules, holdings = self.matched.modules(), {}
        for key in survey.parameters.values():
            declared = self._declared(key.name, parameters.get(key), modules)
            here = self._local_shape(key, parameters)
            holdings[key] = Holding(key, survey.shapes[key], [here], declared)
        ndims = from_every_rank({key: each.ndim for key, each in slots.items()})
        for key, ndim in {key: ndim for each in ndims for key, ndim in each.items()}.items():
            if (whole := survey.shape_of(key, ndim)) is None:
                continue
            weight = holdings[survey.parameters[key.weight]]
            if key in slots and key.weight not in self.matched.flat:
                here = tuple(self.matched.own(key, slots[key]).shape)
            elif whole != weight.shape:
                here = whole
            else:
                here = weight.local_shapes[0] if weight.key in self.kept else (0,) * len(whole)
            holdings[key] = Holding(key, whole, [here])
        return list(holdings.values())

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """For passes that are no part of training."""
        with buffers_kept(self.module):
            yield
        fsdp_private.reshard(self.module)
        self.module.zero_grad()

    @contextlib.contextmanager
    def changed(self, weight: Key, rank: int, by: float) -> Iterator[None]:
        """Adds to that rank's part of a weight for the while."""
        part = torch.ones(0)
        if rank == dist.get_rank():
            part = self.matched.own(weight, self.matched.parameters()[weight])
        kept = part.clone()
        part.add_(by)
        yield
        part.copy_(kept)

    def _keepers(self) -> dict[str, list[int]]:
        kept = from_every_rank(self.kept)
        holders = self.matched.holders
        return {k.name: [r for r in holders[k.name] if k in kept[r]] for k in self.survey.weights}

    def _schedule_state(self, parameters: Mapping[Key, torch.Tensor]) -> dict[Key, Value]:
        """A rank has the rates of its own weights only."""
        if self.remarks.hides_slots or not self.survey.schedule_states:
            return {}
        own = self.stepper.schedule_state(parameters, every_weight=True)
        anywhere = {key for each in from_every_rank(list(own)) for key in each}
        keys = [key for key in self.survey.schedule_states[0] if key in anywhere]
        return {key: own.get(key, []) for key in keys}

    def _local_shape(self, key: Key, parameters: Mapping[Key, torch.Tensor]) -> Shape:
        shape, parameter = self.survey.shapes[key], parameters.get(key)
        if parameter is None:
            return (0,) * len(shape)
        own = self.matched.own(key, parameter)
        all_flat = key.name in self.matched.flat and own.numel() == torch.Size(shape).numel()
        return shape if all_flat else tuple(own.shape)

    def _declared(
        self, name: str, parameter: torch.Tensor | None, modules: Mapping[str, torch.nn.Module]
    ) -> Literal["split", "gathered"] | None:
        if (run := self.matched.flat.get(name)) and run.sharded:
            return "gathered"
        owner = name
        while owner and _is_cut_by_fsdp(parameter):
            owner = owner.rpartition(".")[0]
            if isinstance(modules.get(owner), FSDPModule):
                return "gathered"
        return "split" if remarks.meant_split(self.subject, name) else None


def dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def _is_cut_by_fsdp(parameter: torch.Tensor | None) -> bool:
    """FSDP's axis is the first that shards: after HSDP's, and before those of tensor parallelism.

    Along an axis of one rank, it has nothing to gather.
    """
    if not isinstance(parameter, DTensor):
        return False
    axes = [axis for axis, each in enumerate(parameter.placements) if hasattr(each, "dim")]
    return bool(axes) and parameter.device_mesh.size(axes[0]) > 1
