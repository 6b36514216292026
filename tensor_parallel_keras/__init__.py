"""Tensor parallelism for Keras 3 models."""
