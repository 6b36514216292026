"""What a dropout that is turned off would have done."""

import torch

from parity.frameworks.torch.ranks import local
from parity.subjects.script.probe.torch import dropout_private, raw
from parity.subjects.script.probe.torch.runtimes_private import is_real


def is_traced(given: object) -> bool:
    """A compiler calls dropout only while it traces, and on stand-ins."""
    plain = _plain(given)
    return torch.compiler.is_compiling() or (plain is not None and not is_real(plain))


def draw(given: object) -> tuple[int | None, int | None]:
    """The `mask` and the `value` of a `Dropout` line."""
    if (tensor := _plain(given)) is None or not tensor.numel():
        return None, None
    entries = raw.copy_of(tensor).view(-1)
    value = raw.checksum(entries) if (entries != entries[0]).any() else None
    return dropout_private.draw_a_mask(tensor.numel(), tensor.device), value


def save_for_backward(given: object) -> None:
    """As a real dropout saves its mask. A recomputation ends at the last tensor that was saved."""
    if isinstance(given, torch.Tensor) and given.requires_grad:
        torch.ones((), requires_grad=True).exp()


def _plain(given: object) -> torch.Tensor | None:
    return (
        local(given.detach()) if isinstance(given, torch.Tensor) and not given.is_nested else None
    )
