"""`multi-worker`: `MultiWorkerMirroredStrategy`, with one process for each replica."""

import contextlib
import json
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import psutil
import tensorflow as tf

from parity.adapters.strategies import (
    Shapes,
    StrategySide,
    pass_over_batches,
    refuse_xla,
    whole_shapes,
)
from parity.core.errors import Skip
from parity.core.sides import Candidate, Remarks
from parity.launch.remote import Remote
from parity.processes import hygiene
from parity.processes.parent import clock_stopped
from parity.processes.worker import Worker
from parity.subjects.keras.recipe import Recipe

_LOOPBACK = "127.0.0.1"
_NO_PROXY = {"no_grpc_proxy": _LOOPBACK}
_MENDED = (
    "Keras' fit raises under a plain MultiWorkerMirroredStrategy: it asks `reduce` for the mean of "
    "a tuple, and of a scalar along axis 0. The strategy here is made to take both."
)


@contextlib.contextmanager
def candidate(recipe: Recipe) -> Iterator[Candidate]:
    """The processes are fresh: the strategy must come before a process's first operation."""
    refuse_xla(recipe)
    if recipe.job.device != "cpu":
        raise Skip("the engine multi-worker runs on the CPU only")
    whole = whole_shapes(recipe)
    cluster = {"worker": _free_addresses(recipe.job.world_size)}
    with contextlib.ExitStack() as stack:
        workers = []
        with clock_stopped():
            for rank in range(recipe.job.world_size):
                config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
                env = {"TF_CONFIG": json.dumps(config), **_NO_PROXY}
                workers.append(Worker("tensorflow", f"rank {rank}", env))
                stack.callback(workers[-1].stop)
            for worker in workers:
                worker.wait_until_ready()
        caller = hygiene.context()
        caller = replace(caller, environment=caller.environment | _NO_PROXY)
        yield Remote(workers, _Side, recipe, whole, caller)


class _Side(StrategySide):
    def __init__(self, recipe: Recipe, whole: Shapes, caller: hygiene.Context) -> None:
        strategy = _Strategy()
        self._confined = confine_to_loopback()
        pass_over_batches(strategy)
        hygiene.begin(caller)
        if recipe.float64:
            keras.config.set_floatx("float64")
        super().__init__(recipe, strategy, whole)

    def remarks(self) -> Remarks:
        exposed = "TensorFlow's servers listened on every network interface during this job."
        return Remarks([_MENDED, *super().remarks().notes] + [exposed] * (not self._confined))


class _Strategy(tf.distribute.MultiWorkerMirroredStrategy):
    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        """`fit` averages its logs along axis 0, which scalars don't have."""
        scalar = self.experimental_local_results(value)[0].shape.rank == 0
        return super().reduce(reduce_op, value, None if scalar else axis)


def confine_to_loopback() -> bool:
    """TensorFlow's server listens on every interface, whatever address the cluster gives it.

    Only Linux can narrow a socket that is already listening.
    """
    if not hasattr(socket, "SO_BINDTODEVICE"):
        return False
    try:
        for each in psutil.Process().net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN:
                with socket.fromfd(each.fd, each.family, each.type) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except (OSError, psutil.Error):
        return False
    return True


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [f"{_LOOPBACK}:{each.getsockname()[1]}" for each in sockets]
