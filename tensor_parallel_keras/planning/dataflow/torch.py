"""A torch tensor remembers nothing without autograd, so every call is noted as it happens."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@contextmanager
def tracing() -> Iterator[Callable]:
    with _Notes() as notes:
        yield lambda tensor: notes.operands[tensor]


class _Notes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[Any, list[Any]] = defaultdict(list)  # tensors hash by identity

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in _tensors(result):
            self.operands[tensor] += _tensors([args, list((kwargs or {}).values())])
        return result


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
