"""jax: weights carry a `NamedSharding`, and XLA's partitioner adds the collectives."""

from tensor_parallel_keras.runtimes.jax.devices import reserve_devices
from tensor_parallel_keras.runtimes.jax.runtime import Runtime
from tensor_parallel_keras.runtimes.jax.trainer import Trainer

__all__ = ["Runtime", "Trainer", "reserve_devices"]
