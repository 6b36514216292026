"""Measures, in float64 and without the harness, how far a candidate is from its reference."""

import torch

MASK = -5e3
NEGLIGIBLE_ROW = 1e-7


def scales(correct, masks):
    """Each entry's scale: the larger of its size and the RMS of the others in its last-axis row.

    Masks count in no RMS. A row that is zero, or under `NEGLIGIBLE_ROW` of the whole tensor's RMS,
    gets the tensor's RMS, since float64 cannot tell it from a true zero.
    """
    squares = correct.masked_fill(masks, 0).square()
    counted = (~masks).double()
    others = (squares.sum(-1, keepdim=True) - squares).clamp(0)
    row = (others / (counted.sum(-1, keepdim=True) - counted).clamp(1)).sqrt()
    whole = (squares.sum() / counted.sum().clamp(1)).sqrt()
    scale = torch.maximum(correct.abs(), row)
    return torch.where(scale > NEGLIGIBLE_ROW * whole, scale, whole)


def distances(generated, sides):
    """For each side, the largest |side - reference| / scale over all entries of all results.

    `generated` is built with `exact`, so its narrow parts run in float64 too. An entry is a mask if
    the program says that its output holds masks, and it is under `MASK`. A tensor is left out as
    truly zero if it is all zeros, or if moving the inputs by 1e-12 changes it by a thousandth.
    Three times that change is taken off every gap, as an allowance for float64's own rounding.
    """
    rng = torch.Generator().manual_seed(0)

    def move(value):
        return value * (1 + 1e-12 * torch.randn(value.shape, generator=rng, dtype=value.dtype))

    reference, moved = generated.results("reference"), generated.results("reference", move=move)
    others = {side: generated.results(side) for side in sides}
    largest = dict.fromkeys(sides, 0.0)
    for name, value in reference.items():
        correct = torch.atleast_1d(value)
        change = (moved[name] - correct).abs().max()
        if change >= 1e-3 * correct.abs().max():
            continue
        scale = scales(correct, (correct < MASK) & (generated.holds_mask and name == "y"))
        for side, found in others.items():
            gap = (found[name] - correct).abs() - 3 * change
            ratios = (gap / scale).nan_to_num(1e30).clamp(max=1e30)
            largest[side] = max(largest[side], ratios.max().item())
    return largest
