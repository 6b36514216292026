"""A trace: named NumPy arrays in execution order."""

import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

from parity import spill
from parity.results import Check


class Key(NamedTuple):
    """Names by check:

    - `forward`: a layer's name, with `#2` for its second call and `:1` for one of its outputs;
      the model's own begin with `output`.
    - `gradient`, `update`: a weight's name, or `input:NAME`.
    - `state`: a variable's name; an optimizer slot is `WEIGHT:SLOT`.
    """

    check: Check
    name: str

    @property
    def layer(self) -> str:
        if self.check in ("forward", "outputs"):
            return self.name.partition(":")[0].partition("#")[0]
        if self.check == "loss" or self.name.startswith("input:"):
            return self.name
        return self.name.rpartition("/" if "/" in self.name else ".")[0] or self.name


Value = np.ndarray | list[np.ndarray] | None
"""None is a gradient that autodiff did not give. A list has each rank's copy, where they differ."""

Trace = dict[Key, Value]


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or array.dtype == ml_dtypes.bfloat16


def is_whole(array: np.ndarray) -> bool:
    """Ids and masks hold only whole numbers, whatever their dtype."""
    if not is_float(array):
        return True
    flat = array.reshape(-1)
    whole = all(np.array_equal(part, np.round(part)) for part in (flat[:64], flat))
    spill.release()
    return whole


def eps_of(dtype: object) -> float:
    """The machine epsilon of a dtype or of a policy such as `mixed_bfloat16`."""
    name = str(dtype).removeprefix("mixed_")
    return float(ml_dtypes.finfo(getattr(ml_dtypes, name, name)).eps)


def widened(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.complex128 if array.dtype.kind == "c" else np.float64)


def checksum(array: np.ndarray) -> int:
    found = zlib.crc32(np.ravel(array).view(np.uint8).data)
    spill.release()
    return found


def first_copy(value: Value) -> np.ndarray | None:
    return value[0] if isinstance(value, list) else value
