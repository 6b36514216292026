"""DTensor's draws. On GPUs its shards get other numbers and its copies the same, from one seed.

torch has no such rule for the CPU, where ranks with one seed would draw equal shards.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from parity.subjects.script.probe.torch.stand_in.draws import Draws
from parity.subjects.script.probe.torch.stand_in.machine import Machine
from parity.subjects.script.probe.torch.stand_in.patching import after_import

_MODULES = ("torch.distributed.tensor._random", "torch.distributed._tensor.random")


def install(machine: Machine, draws: Draws) -> None:
    def change(module: ModuleType) -> None:
        vars(module).update(_rng_tracker=tracker, manual_seed=tracker.manual_seed)

    tracker = _Tracker(machine, draws)
    for name in _MODULES:
        after_import(name, change)


class _Tracker:
    distribute_region_enabled = True

    def __init__(self, machine: Machine, draws: Draws) -> None:
        self._machine, self._draws, self._is_seeded = machine, draws, False

    def __bool__(self) -> bool:
        """A script for the CPU draws as it always has."""
        return self._machine.in_use is not None

    def manual_seed(self, seed: int, *args: Any, **kwargs: Any) -> None:
        self._is_seeded = True
        torch.manual_seed(seed)

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        if not self._is_seeded:
            self._take_rank_0s_state()
        self._machine.note("the GPU's random state")
        shard, shards = 0, 1
        for axis, placement in enumerate(spec.placements):
            if hasattr(placement, "dim"):
                size = spec.mesh.size(axis)
                shard, shards = shard * size + spec.mesh.get_coordinate()[axis], shards * size
        stream = generator or self._draws.own
        if shards > 1:
            seed = int(torch.randint(2**31, (), generator=stream, device="cpu"))
            stream = torch.Generator().manual_seed(seed + shard)
        with self._draws.taken_from(stream):
            yield

    def _take_rank_0s_state(self) -> None:
        """As torch does before DTensor's first draw. The CPU's own streams stay apart."""
        self._is_seeded, own = True, self._draws.get_state()
        states = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(states, own)
        if not all(torch.equal(each, own) for each in states):
            self._draws.own = torch.Generator().set_state(states[0])
