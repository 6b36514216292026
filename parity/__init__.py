"""Numerical parity between a model and its sharded form."""
