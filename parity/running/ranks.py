"""Real torch ranks: processes that stay warm across jobs, joined over gloo on loopback."""

import contextlib
import datetime
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from parity.running.remote import Remote, everywhere, forget
from parity.workers import hygiene
from parity.workers.process import Worker, WorkerError, answers
from parity.workers.serve import clock_stopped

_pool: list[Worker] = []


@contextlib.contextmanager
def on_ranks(world_size: int, build: Callable[..., Any], *args: Any) -> Iterator[Remote]:
    """`build(*args)` on each of `world_size` ranks, with the default process group ready."""
    ranks = _warm(world_size)
    with tempfile.TemporaryDirectory(prefix="parity-ranks-") as folder:
        try:
            for rank, worker in enumerate(ranks):
                worker.submit(_join, rank, world_size, Path(folder) / "store", hygiene.context())
            answers(ranks)
            yield Remote(ranks, build, *args)
        finally:
            _release(ranks)


def _release(ranks: list[Worker]) -> None:
    """Keep the ranks for the next job, unless one has died or is waiting in a collective."""
    with contextlib.suppress(WorkerError):
        if all(worker.settles(1) for worker in ranks):
            everywhere(ranks, _leave)
            if not any(worker.spoiled for worker in ranks):
                return
    stop_ranks()


def stop_ranks() -> None:
    while _pool:
        _pool.pop().stop()


def _warm(world_size: int) -> list[Worker]:
    if not all(worker.alive for worker in _pool):
        stop_ranks()
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with clock_stopped():
        for rank in range(len(_pool), world_size):
            _pool.append(Worker("torch", f"rank {rank}", env, fork=True))
        for worker in _pool:
            worker.wait_until_ready()
    return _pool[:world_size]


def _join(rank: int, world_size: int, store: Path, context: hygiene.Context) -> None:
    import torch.distributed as dist

    from tensor_parallel_keras.runtimes.torch.mesh import keep_gloo_from_preempting

    hygiene.begin(context)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(store), world_size),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(days=1),  # the job's own timeout applies
    )
    keep_gloo_from_preempting()


def _leave() -> None:
    import torch.distributed as dist

    from parity.backends import torch_private

    forget()
    if dist.is_initialized():
        dist.destroy_process_group()
    torch_private.forget_meshes()
    hygiene.end()
