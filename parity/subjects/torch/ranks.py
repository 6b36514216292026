"""On a rank: what both kinds of candidate have, whoever runs their training step."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from parity.core.blocks import Blocks
from parity.core.holdings import Holding
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Value
from parity.core.sides import Batch, Observation, Remarks
from parity.frameworks.torch import fsdp_private
from parity.frameworks.torch.groups import from_every_rank
from parity.subjects.torch import checkpoints
from parity.subjects.torch.passes import Pass, Settings
from parity.subjects.torch.sharded import Sharded
from parity.subjects.torch.sharing import Share
from parity.subjects.torch.start import Start
from parity.subjects.torch.survey import Survey


class OnRank:
    def __init__(
        self, job: Job, mesh: Mesh, settings: Settings, survey: Survey, start: Start, batch: Batch
    ) -> None:
        casts_itself = bool(settings.policy) and job.dtype == "float32"
        self._settings, self._survey = replace(settings, casts_itself=casts_itself), survey
        self._blocks = blocks = Blocks(survey.splits, mesh, dist.get_rank())
        self._share = Share(survey, blocks, batch)
        devices = init_device_mesh(job.device, mesh.shape, mesh_dim_names=mesh.names or None)
        self._build = partial(Sharded, job, devices, blocks, settings, survey, start)
        self._sharded = self._build()
        own = set(fsdp_private.policy_dtypes(self._sharded.module))
        dtypes = {dtype for each in from_every_rank(own) for dtype in each}
        narrow = (name for name in ("bfloat16", "float16") if getattr(torch, name) in dtypes)
        self._policy = next(narrow, "")
        if self._policy == settings.policy:
            self._prepare(batch)

    def policy(self) -> str:
        """The 16-bit dtype that it casts to. It can be used only if the settings say the same."""
        return self._policy

    def state(self) -> Mapping[Key, Value]:
        return self._fresh().state()

    def observe(self, batch: Batch) -> Observation[Value]:
        raise NotImplementedError

    def step(self, batch: Batch) -> Mapping[Key, Value]:
        raise NotImplementedError

    def holdings(self) -> list[Holding]:
        return self._sharded.holdings()

    def remarks(self) -> Remarks:
        return self._sharded.remarks

    def save(self, folder: Path) -> None:
        checkpoints.save(self._fresh(), folder)

    def restore(self, folder: Path) -> None:
        checkpoints.restore(self._fresh(), folder)

    def _prepare(self, batch: Batch) -> None:
        """Learn what can be learnt only from a pass."""
        raise NotImplementedError

    def _fresh(self) -> Sharded:
        """With no trace of the passes that were no part of training."""
        return self._sharded

    def _pass(self, batch: Batch, blocks: Blocks) -> Pass:
        block = blocks.take(batch, self._survey.batch_layouts)
        return Pass(self._sharded.subject, self._settings, block, self._share.of_outputs())

    def _holder(self, weight: Key, rank: int) -> int:
        holders = self._sharded.matched.holders[weight.name]
        return rank if rank in holders else holders[0]
