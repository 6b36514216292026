"""jax's tensors: a `parity.frameworks.Framework`."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from parity.core.pieces import Piece
from parity.frameworks import Function, Tensors

NAME = "jax"
A_PROCESS_PER_RANK = False
RUNS_AS_WRITTEN = False
WIDENS_CASTS = True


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


def pieces(tensor: Any) -> list[Piece]:
    """Every device is read: jax itself reads one replica, and a shard_map can leave them apart."""
    tensor = _readable(tensor)
    found = []
    for shard in shards_of(tensor):
        index = tuple(
            range(size)[part] for size, part in zip(tensor.shape, shard.index, strict=True)
        )
        found.append(
            Piece(
                shard.device.id, np.array(shard.data), None if tensor.is_fully_replicated else index
            )
        )
    return found


def shards_of(tensor: jax.Array) -> list[jax.Shard]:
    """Those in this process, in the order of the ranks."""
    return sorted(tensor.addressable_shards, key=lambda each: each.device.id)


def with_shards(tensor: jax.Array, parts: Iterable[Any]) -> jax.Array:
    """Placed as the tensor is, from a copy of each rank's part. Replicas may differ."""
    pairs = zip(parts, shards_of(tensor), strict=True)
    placed = [jax.device_put(np.array(part), shard.device) for part, shard in pairs]
    return jax.make_array_from_single_device_arrays(tensor.shape, tensor.sharding, placed)


def gathered(tensor: Any) -> Any:
    tensor = _readable(tensor)
    if tensor.is_fully_replicated or tensor.is_fully_addressable:
        return tensor
    from jax.experimental import multihost_utils

    return from_numpy(multihost_utils.process_allgather(tensor, tiled=True))


def _readable(tensor: Any) -> Any:
    if isinstance(tensor, jax.core.Tracer):
        raise TypeError("it is being traced: return it from the transformed function instead")
    is_key = jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(tensor) if is_key else tensor


def wait(tensors: Tensors) -> None:
    jax.block_until_ready(list(tensors.values()))


def process() -> tuple[int, int] | None:
    if not jax.distributed.is_initialized():
        return None
    return jax.process_index(), jax.process_count()


def most_ranks() -> int:
    return jax.device_count()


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
