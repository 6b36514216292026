"""Which tensors a tensor was computed from. Only the backend knows, so each has a module here.

Each exports `tracing()`, a context manager for a run without real values. It yields a function
from a tensor to the operands of the operation that made it.
"""
