"""The torch runtime: DTensor weights, and operations that run on their shards."""

from tensor_parallel_keras.runtimes.torch.runtime import Runtime, reserve_devices
from tensor_parallel_keras.runtimes.torch.trainer import Trainer

__all__ = ["Runtime", "Trainer", "reserve_devices"]
