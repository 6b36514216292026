"""torch's private dispatch mode, apart from `private`, which takes seconds to import DTensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class AfterEachOperation(TorchDispatchMode):
    """Shows a function each dense tensor that an operation has made or written to.

    It gets the operation's name without underscores at the ends, its arguments and that tensor.
    """

    def __init__(self, see: Callable[[str, Sequence[Any], torch.Tensor], None]) -> None:
        super().__init__()
        self._see = see

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import torch's compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return result
        writes = op._schema.is_mutable
        # A few operations return their argument's memory without saying so.
        given = set() if writes else {_address(each) for each in _dense(args)}
        name = op.overloadpacket.__name__.strip("_").removeprefix("foreach_")
        for each in _dense(args[0] if writes and result is None else result):
            if _address(each) not in given:
                self._see(name, args, each)
        return result


def _dense(nest: Any) -> list[torch.Tensor]:
    return [
        each
        for each in tree_leaves(nest)
        if type(each) in (torch.Tensor, torch.nn.Parameter)
        and each.layout == torch.strided
        and not (each.is_meta or each._is_zerotensor())
        and each.numel()
    ]


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
