"""The floors of two runs in float64, where the same maths leaves next to no rounding."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from parity.core.arrays import eps_of, is_float
from parity.core.keys import Key
from parity.core.sides import GivenState, Trace
from parity.judge import constants
from parity.judge.constants import K
from parity.judge.floors import Floor, distance
from parity.judge.scales import Scales


def floors_of_same_maths(trace: Trace, before: GivenState | None = None) -> dict[Key, Floor]:
    """`before` has the variables whose changes are in the trace."""
    likes: dict[Hashable, list[float]] = defaultdict(list)
    found = {}
    for key, value in trace.items():
        if value is not None and is_float(value):
            found[key] = (size := distance(value)), value.size, Scales.of(value)
            likes[_kind(key)].append(size.largest)
    floors = {}
    for key, (size, entries, scales) in found.items():
        is_forward = key.check in ("forward", "loss")
        floor = size * ((constants.SAME_FORWARD if is_forward else constants.SAME_BACKWARD) / K)
        stored = distance(before[key]) if before and key in before else Floor()
        floor |= stored * eps_of("float64")
        # A mask may dwarf all other outputs, so theirs is the median.
        like = float((np.median if is_forward else np.max)(likes[_kind(key)]))
        zero = like * (
            constants.ZERO_UPDATE if key.check == "update" else constants.ZERO_IN_FLOAT64
        )
        if size.largest <= zero:
            floor |= Floor(zero * entries**0.5, zero, zero=True)
        else:
            floor |= _by_entry(scales, size | stored, is_forward)
        floors[key] = floor
    return floors


def _kind(key: Key) -> Hashable:
    return key.check, key.part if key.role == "slot" else ""


def _by_entry(scales: Scales, size: Floor, is_forward: bool) -> Floor:
    share = constants.REAL_GAP / K
    if scales.least > constants.LEAST_OWN_SCALE * size.largest:
        return scales.at_least(share)
    return Floor(by_entry=share * (is_forward and scales.uneven))
