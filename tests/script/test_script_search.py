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


PORTS = {
    "heads of a third": ((24, 8), lambda a: a[8:16].T.reshape(8, 2, 4)),
    "heads of some columns": ((8, 24), lambda a: a[:, 16:].reshape(8, 2, 4)),
    "heads first": ((8, 6), lambda a: a.reshape(2, 4, 6).transpose(0, 2, 1)),
    "a bias by heads": ((24,), lambda a: a[8:16].reshape(4, 2).T),
    "a convolution": ((5, 3, 3, 3), lambda a: a.transpose(2, 3, 1, 0)),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("shape", "port"), PORTS.values(), ids=PORTS)
def test_a_tensor_with_other_axes_is_found(shape, port, reverse):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    others = np.arange(values.size).reshape(shape)
    (local, whole), (ours, theirs) = (
        (each, port(each)) if reverse else (port(each), each) for each in (values, others)
    )
    cut = find(local, whole)
    taken = cut.take(ours, theirs.shape)
    assert np.array_equal(taken, theirs[selection(cut.index)])
    assert taken.size == port(values).size
    assert find(local + 1, whole) is None


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_other_values_are_not_found(dtype):
    assert find(OTHER[:6].astype(dtype), WHOLE) is None
    long = np.random.default_rng(2).standard_normal(5000).astype(dtype)
    assert find(long[:50], long[50:]) is None
