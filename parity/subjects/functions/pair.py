"""A `Pair`: any two functions of the same tensors."""

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

from parity import frameworks
from parity.core.arrays import is_whole
from parity.core.errors import Skip
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.sides import Candidate, State
from parity.core.wording import count
from parity.launch.ranks import on_ranks
from parity.loop.loading import build_subject
from parity.subjects.functions import Pair
from parity.subjects.functions.calling import FunctionReference, FunctionSide, cast, supplied
from parity.subjects.functions.experiment import FunctionExperiment

_key_of = partial(Key.named, "outputs")
_NO_PLACEMENT = (
    "Sharding was not checked: a Pair compares only outputs, so a candidate that never shards "
    "passes too. JaxModel and TorchModule check placement."
)


@dataclass(frozen=True)
class World:
    """The candidate's second argument."""

    size: int
    rank: int = 0
    mesh: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Sizes by axis name."""


class PairExperiment(FunctionExperiment):
    def __init__(self, job: Job, subject: Pair) -> None:
        if (ranks := frameworks.load(job.backend).most_ranks()) < job.world_size:
            devices = f"{job.backend} has {count(ranks, 'device')}"
            raise Skip(f"the mesh has {job.world_size} ranks, and {devices}")
        self._subject, given = subject, supplied(subject.tensors)
        nudged = [name for name, each in given.items() if not is_whole(each)]
        super().__init__(job, given, cast(given, job.dtype), nudged)
        self.notes.append(_NO_PLACEMENT)

    def _reference(self, float64: bool) -> FunctionReference:
        return FunctionReference(
            self.job, self._subject.reference, "the reference", _key_of, float64, exact=self._exact
        )

    def candidate(
        self, mesh: Mesh, float64: State | None = None
    ) -> AbstractContextManager[Candidate]:
        how = float64 is not None, self._exact
        if frameworks.load(self.job.backend).A_PROCESS_PER_RANK:
            return on_ranks(mesh.size, _on_a_rank, self.job, *how)
        return contextlib.nullcontext(_side(self.job, self._subject, 0, *how))


def _on_a_rank(job: Job, float64: bool, exact: bool) -> FunctionSide:
    subject, place = build_subject(job), frameworks.load(job.backend).process()
    assert isinstance(subject, Pair) and place is not None
    return _side(job, subject, place[0], float64, exact)


def _side(job: Job, subject: Pair, rank: int, float64: bool, exact: bool) -> FunctionSide:
    world = World(job.world_size, rank, job.mesh.sizes)
    return FunctionSide(
        job, lambda t: subject.candidate(t, world), "the candidate", _key_of, float64, exact=exact
    )
