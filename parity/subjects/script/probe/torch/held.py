"""A variable as this rank holds it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import nn

from parity.core.indices import Index
from parity.frameworks.torch.ranks import is_dtensor, local
from parity.subjects.script.probe.torch import raw


@dataclass(eq=False)
class LocalVariable:
    tensor: torch.Tensor
    """As a module or an optimizer has it. Several variables may lie in one flat tensor."""
    homes: list[tuple[nn.Module, str]] = field(default_factory=list)
    role: Literal["weight", "frozen", "buffer"] = "weight"
    whole: tuple[int, ...] | None = None
    index: Index | None = None
    start: int | None = None
    span: slice | None = None
    """Its entries in that flat tensor."""
    gathered: bool = False
    id: int = 0

    def part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """This variable's entries in the tensor, or in a gradient or slot that is laid out so."""
        tensor = local(tensor.detach())
        if self.span is None or tensor.shape != local(self.tensor).shape:
            return tensor
        return tensor.view(-1)[self.span]

    def own_part(self, gradient: torch.Tensor) -> torch.Tensor:
        """As `part_of`, but a DTensor stays one, and so still tells where it lies."""
        return gradient if is_dtensor(gradient) and self.span is None else self.part_of(gradient)

    def mark(self) -> int | None:
        """A checksum of its value."""
        return raw.checksum(value) if has_memory(value := self.value()) else None

    def value(self) -> torch.Tensor:
        if self.role == "buffer":  # a module may assign a new tensor instead of changing the old
            module, name = self.homes[0]
            if isinstance(now := getattr(module, name, None), torch.Tensor):
                self.tensor = now
        return self.part_of(self.tensor.data)

    def gradient(self) -> torch.Tensor | None:
        return self.tensor.grad if self.tensor.is_leaf else None


def has_memory(tensor: torch.Tensor) -> bool:
    """FSDP frees a gathered weight's storage, and reading it then would end the process."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return not (plain and tensor.numel()) or bool(tensor.untyped_storage().size())


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Behind autograd's back. An expanded tensor, whose entries share memory, is left as it is."""
    steps: Iterator[tuple[int, int]] = zip(tensor.stride(), tensor.shape, strict=True)
    if (
        values.numel() == tensor.numel()
        and has_memory(tensor)
        and all(step or size < 2 for step, size in steps)
    ):
        tensor.data.copy_(values.reshape(tensor.shape))
