"""tensorflow: DTensor runs the ops that it can split, and ordinary TensorFlow runs the rest.

A call passes through `dispatch` (catches it), `graph` (flattens it), `rules` and `schedule` (decide
what runs where) and `stages` (compiles and runs each part).
"""

from tensor_parallel_keras.runtimes.tensorflow.devices import reserve_devices
from tensor_parallel_keras.runtimes.tensorflow.runtime import Runtime
from tensor_parallel_keras.runtimes.tensorflow.trainer import Trainer

__all__ = ["Runtime", "Trainer", "reserve_devices"]
