"""Values that the probe puts into a variable, so that its first value shows where it came from."""

import numpy as np

_BITS = np.uint64(0x7FFD_EAD0_0000_0000)
UNINITIALISED = float(_BITS.view(np.float64))
"""A NaN that no arithmetic makes, and that is still told from others after a cast to float32."""
LOADED = 0.15625
"""For a run with new draws. It is exact in every float type."""


def is_uninitialised(array: np.ndarray) -> bool:
    if array.itemsize < 4:
        return bool(np.isnan(array).any())
    bits = np.asarray(array[np.isnan(array)], np.float64).view(np.uint64)
    return bool((bits << np.uint64(1) == _BITS << np.uint64(1)).any())
