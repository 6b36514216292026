"""Tensor parallelism for Keras 3 models."""

from tensor_parallel_keras import runtimes
from tensor_parallel_keras.plan import Placement, Plan
from tensor_parallel_keras.planning.planner import plan_model
from tensor_parallel_keras.planning.rules import Split, register_rule
from tensor_parallel_keras.tensor_parallel_keras import TensorParallelKeras

__all__ = ["Placement", "Plan", "Split", "TensorParallelKeras", "plan_model", "register_rule"]

runtimes.current().reserve_devices()
