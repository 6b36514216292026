"""Joining what the ranks hold."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.core.blocks import Blocks, Fold, Split
from parity.core.mesh import Mesh
from parity.core.pieces import Piece, flat_pieces, join, positions

WHOLE = np.arange(24, dtype="float32").reshape(4, 6)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.permutations(range(6)), st.integers(0, 6), st.integers(0, 4), st.integers(1, 2))
def test_any_cut_in_any_order_gives_the_whole_back(order, column, row, replicas):
    indices = [
        (rows, positions(columns))
        for rows in (range(row), range(row, 4))
        for columns in (order[:column], order[column:])
    ]
    arrays = [WHOLE[list(rows)][:, list(columns)] for rows, columns in indices]
    pieces = [
        Piece(rank, *each)
        for rank, each in enumerate([*zip(arrays, indices, strict=True)] * replicas)
    ]
    joined = join(pieces)
    assert (len(joined.copies), joined.replicated) == (1, replicas == 2)
    np.testing.assert_array_equal(joined.first, WHOLE)


def test_terms_are_added_in_a_wider_type():
    terms = [np.array(each, ml_dtypes.bfloat16) for each in (256, 1, 1)]
    total = join(
        [Piece(rank, each, term=rank, factor=0.5) for rank, each in enumerate(terms)]
    ).first
    assert (total.dtype, float(total)) == (ml_dtypes.bfloat16, 129)


@pytest.mark.parametrize(
    ("pieces", "problem"),
    [
        ([Piece(0, WHOLE), Piece(1, None)], "missing or None on rank 1"),
        ([Piece(0, WHOLE[2:], (range(2, 4), range(6)))], "don't fit"),
        (
            [
                Piece(0, WHOLE[:3], (range(3), range(6))),
                Piece(1, WHOLE[2:], (range(2, 4), range(6))),
            ],
            "don't fit",
        ),
        ([Piece(0, WHOLE, (range(2), range(6)))], "don't fit"),
        (
            [Piece(0, WHOLE, along=0), Piece(1, WHOLE[:, :5], along=0)],
            "don't fit together along axis 0",
        ),
        ([Piece(0, WHOLE, along=0), Piece(1, WHOLE.astype("float16"), along=0)], "float16"),
    ],
)
def test_pieces_that_make_no_tensor_are_a_problem_and_never_a_value(pieces, problem):
    joined = join(pieces)
    assert joined.first is None
    assert problem in joined.problem


def test_blocks_of_two_axes_are_found_in_a_flattened_tensor():
    mesh = Mesh.named({"data": 2, "context": 2})
    splits = [Split(0, 3, ("data",)), Split(1, 5, ("context",))]
    batch = np.arange(15).reshape(3, 5)
    pieces = []
    for rank in range(4):
        blocks = Blocks(splits, mesh, rank)
        flat = blocks.take({"x": batch}, {"x": (Fold(0), Fold(1))})["x"].ravel()
        pieces.append(blocks.placed(Piece(rank, flat), (15,), (Fold(0), Fold(0, outer=3))))
    assert [len(each.array) for each in pieces] == [6, 4, 3, 2]
    np.testing.assert_array_equal(join(pieces).first, np.arange(15))


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_flat_runs_make_the_whole_tensor(shape, data):
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    cuts = sorted(data.draw(st.lists(st.integers(0, whole.size), max_size=3)))
    runs = zip([0, *cuts], np.split(whole.ravel(), cuts), strict=True)
    pieces = [p for n, (at, run) in enumerate(runs) for p in flat_pieces(n, run, at, whole.shape)]
    assert np.array_equal(join(pieces).first, whole)
