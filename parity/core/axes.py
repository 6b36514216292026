"""The values that each axis of a run can take. The first is the default."""

import difflib
import importlib.util
from collections.abc import Iterable

from parity.core.errors import UsageError

BACKENDS = ("jax", "tensorflow", "torch")
DTYPES = ("float32", "mixed_bfloat16", "mixed_float16")
MODES = ("auto", "eager", "compiled")
OPTIMIZERS = (
    *("sgd", "adam", "adadelta", "adafactor", "adagrad", "adamax", "adamw", "ftrl", "lamb"),
    *("lion", "muon", "nadam", "rmsprop"),
)
SCRIPT_ENGINE = "script"
NO_FRAMEWORK = "none"
"""The backend of a script's job and of its worker. The commands import their own."""

MAX_WORLD_SIZE = 8
MAX_STEPS = 10_000
DEVICES = ("cpu", "cuda")
MAX_MICRO_BATCHES = 1024


def installed_backends() -> tuple[str, ...]:
    return tuple(name for name in BACKENDS if importlib.util.find_spec(name))


def not_installed(backend: str) -> str:
    return f"{backend} is not installed: install keras-parity[{backend}]"


def one_of(axis: str, value: str, valid: Iterable[str], error: type[Exception] = UsageError) -> str:
    """The value if it is valid, else an error that offers the nearest one."""
    valid = list(valid)
    if value in valid:
        return value
    nearest = difflib.get_close_matches(str(value).lower(), valid, n=1, cutoff=0.5)
    hint = f" did you mean {nearest[0]!r}?" if nearest else ""
    raise error(f"unknown {axis} {value!r}:{hint} Choose from {', '.join(valid)}.")


def within(axis: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise UsageError(f"{axis} must be a whole number from {lowest} to {highest}, not {value!r}")
    return value
