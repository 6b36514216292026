"""Where a part lies in a whole tensor. It needs no NumPy, since a script's probe uses it."""

from collections.abc import Iterable

Index = tuple[range | tuple[int, ...], ...]
"""For each axis, the positions in the whole tensor. `positions` makes equal ones compare equal."""


def positions(values: Iterable[int]) -> range | tuple[int, ...]:
    if isinstance(values, range):
        return values
    found = tuple(values.tolist() if hasattr(values, "tolist") else map(int, values))
    run = range(found[0], found[0] + len(found)) if found else range(0)
    return run if found == tuple(run) else found
