"""The probe for scripts that train with Keras' `fit` or `train_on_batch`, on any backend."""

BEFORE_ACTIVATION = " (before its activation)"
"""The part of a layer's output that torch's `Linear` or `Conv2d` would return."""
