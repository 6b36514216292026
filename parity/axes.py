"""The values that each axis of a run can take. The first is the default."""

import importlib.util

BACKENDS = ("jax", "tensorflow", "torch")


def installed_backends() -> tuple[str, ...]:
    return tuple(name for name in BACKENDS if importlib.util.find_spec(name))
