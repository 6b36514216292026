"""Small questions about NumPy arrays, bfloat16 ones included."""

import zlib

import ml_dtypes
import numpy as np

from parity.core import spill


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


def identical(a: np.ndarray, b: np.ndarray) -> bool:
    """To the bit, so that NaN equals itself."""
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):
        return True
    return np.array_equal(np.ravel(a).view(np.uint8), np.ravel(b).view(np.uint8))
