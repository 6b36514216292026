"""On a rank: the default process group."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from parity.core.devices import device

T = TypeVar("T")


def join(rank: int, world_size: int, store: Path) -> None:
    if on_cuda := device() == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_cuda else "gloo",
        store=dist.FileStore(str(store), world_size),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(days=1),  # the job's own timeout applies
    )
    yield_to_computation()


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    if "torch.distributed.tensor" in sys.modules:  # it is slow to import
        from parity.frameworks.torch import private

        private.forget_meshes()


def from_every_rank(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def yield_to_computation() -> None:
    """Call it after making groups. Each has a socket thread that spins, and with more ranks than
    cores that thread would preempt the one that it is waiting for."""
    for thread in socket_threads():
        with contextlib.suppress(OSError):
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def socket_threads() -> Iterator[int]:
    """One for each group that is alive. Only Linux lists threads so."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp_loop"):
                yield int(name.parent.name)
