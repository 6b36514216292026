"""Real torch ranks: processes that stay warm across jobs, joined on loopback."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from parity.launch.remote import Remote, everywhere, forget
from parity.processes import hygiene
from parity.processes.parent import clock_stopped, spoil
from parity.processes.scratch import scratch_folder
from parity.processes.worker import Worker, WorkerError, answers

_LOOPBACK = "127.0.0.1"
# torch holds on to some destroyed groups, and the thread of each keeps waking.
_MOST_GROUPS_LEFT = 8
_SLOW_IMPORTS = (
    *("keras", "tensor_parallel_keras", "torch._dynamo", "torch.distributed.tensor"),
    "transformers.modeling_utils",
)

_pool: list[Worker] = []
_shared_imports: set[str] = set()


@contextlib.contextmanager
def on_ranks(world_size: int, build: Callable[..., object], *args: object) -> Iterator[Remote]:
    """`build(*args)` on each of `world_size` ranks, with the default process group ready."""
    ranks = _warm(world_size, build.__module__)
    with socket.create_server((_LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    with scratch_folder("ranks") as folder:
        try:
            for rank, worker in enumerate(ranks):
                store = Path(folder) / "store"
                worker.submit(_join, rank, world_size, store, port, hygiene.context())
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


def _warm(world_size: int, module: str) -> list[Worker]:
    """What this worker has needed, the ranks will need: it is imported once, before they fork."""
    imports = [name for name in _SLOW_IMPORTS if name in sys.modules]
    if not _shared_imports.issuperset(imports) or any(worker.outdated() for worker in _pool):
        stop_ranks()
    _shared_imports.update(imports)
    imports += [module] if module.startswith("parity.") else []
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with clock_stopped():
        for rank in range(len(_pool), world_size):
            _pool.append(Worker("torch", f"rank {rank}", env, fork_with=imports))
        for worker in _pool:
            worker.wait_until_ready()
    return _pool[:world_size]


def _join(rank: int, world_size: int, store: Path, port: int, context: hygiene.Context) -> None:
    from parity.frameworks.torch import groups

    hygiene.begin(context)
    os.environ.update(_as_torchrun_sets(rank, world_size, port, run=store.parent.name))
    groups.join(rank, world_size, store)


def _leave() -> None:
    from parity.frameworks.torch import groups

    forget()
    groups.leave()
    hygiene.end()
    if len(list(groups.socket_threads())) > _MOST_GROUPS_LEFT:
        spoil()


def _as_torchrun_sets(rank: int, world_size: int, port: int, run: str) -> dict[str, str]:
    """For one host. The ranks meet through a file, so the port is free for the case's own use."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": run,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }
