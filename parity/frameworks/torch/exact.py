"""Exact float64 on torch: the code's own casts and factories give float64, whatever they name."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from parity.core.errors import CaseError
from parity.frameworks import Function, Tensors
from parity.frameworks.torch.dispatch_private import InPlaceOfEachOperation, Operation

_WIDER = {
    **dict.fromkeys((torch.float32, torch.bfloat16, torch.float16), torch.float64),
    torch.complex64: torch.complex128,
}
"""A cast to 8 bits or to integers is quantisation, and so part of the function."""
_DRAWS = frozenset({"rand", "rand_like", "randn", "randn_like"})
_DRAWS_IN_PLACE = frozenset({"normal_", "uniform_"})


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Raises if anything inside is rounded to a narrower float all the same."""
    widening, before = _Widening(), torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with InPlaceOfEachOperation(widening):
            yield
    finally:
        torch.set_default_dtype(before)
    if widening.refusal:  # the code has caught it, and gone another way
        raise CaseError(widening.refusal)


def function(plain: Function) -> Function:
    def run(tensors: Tensors) -> Tensors:
        with scope():
            return plain(tensors)

    return run


class _Widening:
    refusal = ""

    def __call__(self, operation: Operation) -> Any:
        name, arguments = operation.name, operation.arguments
        if name == "view" and isinstance(dtype := arguments[1], torch.dtype):
            source = arguments[0].dtype
            if source != dtype and (source.is_floating_point or dtype.is_floating_point):
                self._refuse("it reads the bits of a float")
            return operation.run()
        if operation.is_view:
            return operation.run()
        # Another dtype would draw other numbers from the same seed.
        if name in _DRAWS:
            return operation.run(dtype=torch.float32).double()
        if name in _DRAWS_IN_PLACE and arguments[0].dtype == torch.float64:
            drawn = torch.empty_like(arguments[0], dtype=torch.float32)
            return arguments[0].copy_(operation.on(drawn).run())
        result = operation.reading(self._widened).run()
        for each in operation.tensors_made(result):
            # Such as an optimizer's count of its steps.
            if each.dtype in _WIDER and not (each.dtype == torch.float32 and _is_whole(each)):
                self._refuse(f"{name} writes {_named(each.dtype)}")
        return result

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not (isinstance(value, torch.Tensor) and value.dtype in _WIDER):
            return value
        # The other side may compute the same constant, and now without its rounding.
        if not _is_whole(value):
            self._refuse(f"it uses a tensor that is already rounded to {_named(value.dtype)}")
        return value.to(_WIDER[value.dtype])

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        raise CaseError(reason)


def _is_whole(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and torch.equal(tensor, tensor.round())


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
