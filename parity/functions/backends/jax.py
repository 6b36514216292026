"""`parity.functions.backends.Backend` for jax."""

from collections import OrderedDict
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from parity.functions.backends import Function, Tensors

NAME = "jax"
A_PROCESS_PER_RANK = False


def owns(value: Any) -> bool:
    return isinstance(value, jax.Array)


def from_numpy(array: np.ndarray) -> Any:
    return jax.device_put(np.array(array))


def zeros_like(tensor: Any) -> Any:
    return jax.numpy.zeros_like(tensor)


def like(tensor: Any, array: np.ndarray) -> Any:
    if not tensor.committed:
        return from_numpy(array)
    return jax.make_array_from_callback(array.shape, tensor.sharding, lambda index: array[index])


def copies(tensor: Any) -> list[np.ndarray]:
    if isinstance(tensor, jax.core.Tracer):
        raise TypeError("it is being traced: return it from the transformed function instead")
    if jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key):
        tensor = jax.random.key_data(tensor)
    if tensor.is_fully_replicated:
        # jax reads one device and trusts the rest, which a shard_map can leave different.
        return [np.array(shard.data) for shard in tensor.addressable_shards]
    if not tensor.is_fully_addressable:
        from jax.experimental import multihost_utils

        return [np.array(multihost_utils.process_allgather(tensor, tiled=True))]
    shards = tensor.addressable_shards
    replicas = 1 + max(shard.replica_id for shard in shards)
    wholes = [np.empty(tensor.shape, tensor.dtype) for _ in range(replicas)]
    for shard in shards:
        wholes[shard.replica_id][shard.index] = np.asarray(shard.data)
    return wholes


def wait(tensors: Tensors) -> None:
    jax.block_until_ready(list(tensors.values()))


def process() -> tuple[int, int] | None:
    if not jax.distributed.is_initialized():
        return None
    return jax.process_index(), jax.process_count()


def float64() -> AbstractContextManager[Any]:
    return jax.enable_x64(True)


def compiled(function: Function) -> Function:
    # jax sorts the keys of a plain dict.
    jitted = jax.jit(lambda tensors: OrderedDict(function(dict(tensors))))
    return lambda tensors: jitted(OrderedDict(tensors))


def as_keras_runs(function: Function) -> Function:
    return compiled(function)


def jvp(function: Function, at: Tensors, tangents: Tensors) -> Tensors:
    return jax.jvp(function, (dict(at),), (dict(tangents),))[1]


def vjp(function: Function, at: Tensors, cotangents: Tensors) -> Tensors:
    return jax.vjp(lambda tensors: dict(function(tensors)), dict(at))[1](dict(cotangents))[0]
