"""Decides where each weight of a model lives. Nothing here needs a device."""

from tensor_parallel_keras import hub_private  # noqa: F401  (lets keras-hub be imported)
from tensor_parallel_keras.planning import expert_rules, layer_rules  # noqa: F401  (registers them)
