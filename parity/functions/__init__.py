"""Subjects that are plain functions of named tensors: `Pair` and `Derivatives`."""
