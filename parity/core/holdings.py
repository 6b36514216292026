"""What a candidate reports of how it stores its variables, and of what its ranks exchange."""

from dataclasses import dataclass, field
from typing import Literal

from parity.core.keys import Key


@dataclass(frozen=True)
class Holding:
    """How one variable is stored, as read from the runtime."""

    key: Key
    shape: tuple[int, ...]
    local_shapes: list[tuple[int, ...]]
    declared: Literal["split", "gathered", "replicated"] | None = None
    """What the engine's plan says, if it has one."""
    reason: str = ""

    @property
    def sharded(self) -> bool:
        return any(local != self.shape for local in self.local_shapes)


@dataclass(frozen=True)
class CollectiveLog:
    counts: dict[str, int]
    """By kind: `all-reduce`, `all-gather`, `reduce-scatter`, `all-to-all` and so on."""
    gathered: frozenset[str] = field(default_factory=frozenset)
    """The weights that were gathered whole."""
