"""Backward passes that the user's own code starts."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode


class OwnBackward(TorchFunctionMode):
    """Notes what is differentiated inside it, and multiplies that by a factor."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor
        self._differentiated: set[Node] = set()

    def covers(self, loss: torch.Tensor) -> bool:
        """Whether every path from this loss to a leaf has had its backward pass."""
        waiting, seen = [loss.grad_fn], set(self._differentiated)
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            if node is None or not node.next_functions:
                return False
            seen.add(node)
            waiting += [each for each, _ in node.next_functions if each is not None]
        return True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward):
            roots = args[0]
            scaled = self._noted(roots) if torch.is_tensor(roots) else [*map(self._noted, roots)]
            args = (scaled, *args[1:])
        return func(*args, **(kwargs or {}))

    def _noted(self, root: torch.Tensor) -> torch.Tensor:
        node = root.grad_fn
        while node is not None:  # what is differentiated may be a multiple of what is returned
            self._differentiated.add(node)
            before = [each for each, _ in node.next_functions if each is not None]
            scales = node.name().startswith(("MulBackward", "DivBackward")) and len(before) == 1
            node = before[0] if scales else None
        return root if self._factor == 1 else root * self._factor
