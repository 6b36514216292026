"""Decides where each weight of a model lives. Nothing here needs a device."""

from tensor_parallel_keras.planning import layer_rules  # noqa: F401  (registers them)
