"""Finding a shard in a whole tensor by its values."""

import ml_dtypes
import numpy as np
import pytest

from parity.core.pieces import selection
from parity.subjects.script.matching.search import find

WHOLE = np.random.default_rng(0).standard_normal((12, 8), np.float32)
OTHER = np.random.default_rng(1).standard_normal((12, 8), np.float32)
CUTS = {
    "rows": lambda a: a[4:8],
    "every other column": lambda a: a[:, 1::2],
    "a part of each of three": lambda a: a[[2, 3, 6, 7, 10, 11]],
    "both axes": lambda a: a[6:, 4:],
    "transposed": lambda a: a[:6].T,
    "padded": lambda a: np.pad(a[9:], [(0, 1), (0, 0)]),
    "fused with another": lambda a: np.concatenate([OTHER[:4].astype(a.dtype), a[:4]]),
    "one of a stack": lambda a: np.stack([OTHER.astype(a.dtype), a]),
    "the end of a flat buffer": lambda a: np.pad(a.ravel()[50:], (0, 2)),
    "within a flat buffer": lambda a: np.concatenate([OTHER[0].astype(a.dtype), a.ravel()[:21]]),
}


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("cutter", CUTS.values(), ids=CUTS)
def test_a_cut_also_places_another_tensor_that_is_cut_so(cutter, dtype):
    cut = find(cutter(WHOLE.astype(dtype)), WHOLE)
    numbers = np.arange(1000, 1000 + WHOLE.size, dtype=np.float32).reshape(WHOLE.shape)
    taken = cut.take(cutter(numbers), WHOLE.shape)
    assert np.array_equal(taken, (numbers.ravel() if cut.flat else numbers)[selection(cut.index)])
    assert taken.size == (cutter(numbers) >= 1000).sum()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_other_values_are_not_found(dtype):
    assert find(OTHER[:6].astype(dtype), WHOLE) is None
    long = np.random.default_rng(2).standard_normal(5000).astype(dtype)
    assert find(long[:50], long[50:]) is None
