"""Shrinks a layer's output to weighted sums of neighbours, which any one wrong entry would move."""

import torch

from parity.frameworks.torch.dispatch_private import unobserved
from parity.subjects.script.lines import SUMMED, Tensor
from parity.subjects.script.probe.torch import raw

_WEIGHTS = [(-1) ** bin(at).count("1") * 2 ** -(2 + at / SUMMED) for at in range(SUMMED)]
"""No two are the same, so that entries which change places show too."""
_MASK = 1e4
"""An entry of this size may be a mask, which would hide its neighbours."""


def shrunk(line: Tensor, values: torch.Tensor) -> torch.Tensor:
    """Along the last axis, unless it has to stay whole. The line is changed to fit."""
    if values.ndim < 2 or not values.is_floating_point() or not values.numel():
        return values
    width = values.shape[-1]
    whole, runs = line.whole[-1] if line.whole else width, line.index[-1] if line.index else []
    is_aligned = all(a % SUMMED == 0 and (b % SUMMED == 0 or b == whole) for a, b in runs)
    if width < 2 * SUMMED or not is_aligned or not raw.largest(values) < _MASK:
        return values
    line.summed = width
    if line.whole:
        line.whole = (*line.whole[:-1], _groups(whole))
    if line.index:
        line.index = [*line.index[:-1], [(_groups(a), _groups(b)) for a, b in runs]]
    with unobserved():
        wide = values if values.itemsize > 2 else values.float()
        if width % SUMMED:
            wide = torch.nn.functional.pad(wide, (0, -width % SUMMED))
        rows, weights = wide.view(-1, SUMMED), wide.new_tensor(_WEIGHTS)
        sums = torch.mv(rows, weights, out=wide.new_empty(len(rows)))  # with `out`, no autocast
        return sums.view(*values.shape[:-1], -1).to(values.dtype)


def _groups(size: int) -> int:
    return -(-size // SUMMED)
