"""What the catalogue's files share."""

import keras
from hypothesis import strategies as st

# Divides by 2, 3, 4 and 8. With one axis this long, a runtime that only splits evenly has
# something to split, whatever the other sizes are.
WIDTH = 24

sizes = st.integers(2, 40)
lengths = st.integers(2, 9)
head_counts = st.integers(1, 8)
flags = st.booleans()


def chain(shape, *layers, dtype=None):
    """These layers in a row, on inputs of this shape (without the batch axis)."""
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def behind_dense(units, *layers, outer=()):
    """For layers with nothing to split: feed them the split last axis of `(*outer, units)`."""
    return chain((*outer, WIDTH), keras.layers.Dense(units), *layers)
