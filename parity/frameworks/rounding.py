"""Random rounding, as in Monte Carlo arithmetic: what the frameworks' `rounding` modules share.

A result moves by -1, 0 or +1 in its last bit. The move is a hash of its size and a seed, so equal
values round alike, as they really do: ties stay ties, and what cancels exactly still does. Whole
numbers stay as they are, since counts, ids and masks are exact.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

EPS_OF_FLOAT32 = 2.0**-23


def last_bit_moves(bits: Any, seed: Any, shifted: Callable[..., Any] = operator.rshift) -> Any:
    """For any framework's tensors. `bits` are those of the values' sizes, as int32."""
    mixed = bits + seed
    mixed *= 0x2545F491
    mixed *= mixed | 1
    return (shifted(mixed, 30) & 1) - (shifted(mixed, 29) & 1)


def of_log_sum(eps: float, terms: int) -> float:
    """The absolute error of the log of a sum that is near 1, as inside a fused log-softmax.

    No relative change of the result shows it, and it is all that a confident model's loss holds.
    """
    return max(eps, EPS_OF_FLOAT32 * math.sqrt(terms) / 4)
