"""`multi-worker`: `MultiWorkerMirroredStrategy`, with one process for each replica."""

import contextlib
import json
import socket
from collections.abc import Iterator, Sequence
from dataclasses import replace

import keras
import tensorflow as tf

from parity.engines.data_parallel import Shapes, joined
from parity.engines.strategies import StrategySide, refuse_xla, whole_shapes
from parity.keras_models.recipe import Recipe
from parity.running.remote import Remote
from parity.running.sides import Batch, Candidate, Observation
from parity.workers import hygiene
from parity.workers.process import Worker
from parity.workers.serve import clock_stopped

_LOOPBACK = "127.0.0.1"
_NO_PROXY = {"no_grpc_proxy": _LOOPBACK}


@contextlib.contextmanager
def candidate(recipe: Recipe) -> Iterator[Candidate]:
    """The processes are fresh: the strategy must come before a process's first operation."""
    refuse_xla(recipe)
    whole = whole_shapes(recipe)
    cluster = {"worker": _free_addresses(recipe.job.world_size)}
    with contextlib.ExitStack() as stack:
        workers = []
        with clock_stopped():
            for rank in range(recipe.job.world_size):
                config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
                env = {"TF_CONFIG": json.dumps(config), "CUDA_VISIBLE_DEVICES": "", **_NO_PROXY}
                workers.append(Worker("tensorflow", f"rank {rank}", env))
                stack.callback(workers[-1].stop)
            for worker in workers:
                worker.wait_until_ready()
        yield _Cluster(workers, recipe, whole)


class _Cluster(Remote):
    def __init__(self, workers: Sequence[Worker], recipe: Recipe, whole: Shapes) -> None:
        caller = hygiene.context()
        caller = replace(caller, environment=caller.environment | _NO_PROXY)
        super().__init__(workers, _join, recipe, whole, caller)
        self._whole = whole

    def observe(self, batch: Batch) -> Observation:
        return joined(self.each("seen", batch), self._whole)


def _join(recipe: Recipe, whole: Shapes, caller: hygiene.Context) -> StrategySide:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    hygiene.begin(caller)
    if recipe.float64:
        keras.config.set_floatx("float64")
    return StrategySide(recipe, strategy, whole)


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [f"{_LOOPBACK}:{each.getsockname()[1]}" for each in sockets]
