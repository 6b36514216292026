"""Exact float64 on torch: the code's own casts and factories give float64, whatever they name."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from parity.core.errors import CaseError
from parity.frameworks import Function, Tensors
from parity.frameworks.torch.dispatch_private import InPlaceOfEachOperation, Operation

WIDER = {
    **dict.fromkeys((torch.float32, torch.bfloat16, torch.float16), torch.float64),
    torch.complex64: torch.complex128,
}
"""A cast to 8 bits or to integers is quantisation, and so part of the function."""
_RANDOM_LAYERS = re.compile("attention|dropout|rnn|lstm|gru|rrelu")
_PICK_ENTRIES = frozenset({"index", "index_select"})
_DATA_SET = 1 << 24
"""An array from NumPy with more entries is widened only as parts of it are read."""


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Raises if anything inside is rounded to a narrower float all the same."""
    widening, before = Widening(strict=True), torch.get_default_dtype()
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


class Widening:
    """Runs an operation in float64. A `strict` one refuses what is rounded all the same.

    A whole script can't be held to that: it reads files, and its data comes from NumPy.
    """

    def __init__(self, strict: bool) -> None:
        self._strict, self.refusal = strict, ""
        self.casts: set[str] = set()
        """The types that were asked for, and not given."""

    def __call__(self, operation: Operation) -> Any:
        name, arguments = operation.name, operation.arguments
        if name == "view" and isinstance(dtype := arguments[1], torch.dtype):
            source = arguments[0].dtype
            if source != dtype and (source.is_floating_point or dtype.is_floating_point):
                self._refuse("it reads the bits of a float")
            from_a_file = source == torch.uint8
            return self._widened(operation.run()) if from_a_file else operation.run()
        if operation.is_view or operation.is_collective or _awaits_a_storage(operation):
            return operation.run()
        if operation.is_random and not _RANDOM_LAYERS.search(name):
            return _drawn_as_written(operation)
        if name in _PICK_ENTRIES:  # the source may be a whole data set
            return self._widened(operation.run())
        if name == "lift_fresh" and arguments[0].numel() > _DATA_SET:
            return operation.run()
        if name.startswith(("_amp_", "_fused_")):
            return _with_scalers_numbers_in_float32(operation)
        result = operation.reading(self._widened).run()
        for each in operation.tensors_made(result) if self._strict else ():
            # Such as an optimizer's count of its steps.
            if each.dtype in WIDER and not (each.dtype == torch.float32 and _is_whole(each)):
                self._refuse(f"{name} writes {_named(each.dtype)}")
        return result

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in WIDER:
            self.casts.add(_named(value))
            return WIDER[value]
        if not (isinstance(value, torch.Tensor) and value.dtype in WIDER):
            return value
        # The other side may compute the same constant, and now without its rounding.
        if self._strict and not _is_whole(value):
            self._refuse(f"it uses a tensor that is already rounded to {_named(value.dtype)}")
        return value.to(WIDER[value.dtype])

    def _refuse(self, reason: str) -> None:
        if self._strict:
            self.refusal = reason
            raise CaseError(reason)


def _drawn_as_written(operation: Operation) -> Any:
    """float64 would draw other numbers from the same seed."""

    def narrowed(value: Any) -> Any:
        is_wide = isinstance(value, torch.Tensor) and value.dtype == torch.float64
        return value.float() if is_wide else value

    given = operation.named()
    narrow = operation.given({name: narrowed(each) for name, each in given.items()})
    if operation.name.endswith("_") or "out" in given:
        return given["out" if "out" in given else "self"].copy_(narrow.run())
    takes_default = operation.name in ("rand", "randn", "normal") and "size" in given
    drawn = narrow.run(dtype=given.get("dtype") or torch.float32) if takes_default else narrow.run()
    return drawn.double() if drawn.is_floating_point() else drawn


def _awaits_a_storage(operation: Operation) -> bool:
    """`torch.load` and `deepcopy` make such a tensor, and then point it at bytes of that dtype."""
    if operation.name == "empty":
        return list(operation.arguments[0]) == [0]
    return operation.name == "new_empty" and not operation.arguments[1]


def _with_scalers_numbers_in_float32(operation: Operation) -> Any:
    """The kernels of loss scaling take no other type for them. They are exact in it."""
    names = {"found_inf", "inv_scale", "grad_scale"}
    names |= {"self"} if operation.name == "_amp_update_scale_" else set()
    wide = {k: v for k, v in operation.named().items() if k in names and v is not None}
    narrow = {name: each.float() for name, each in wide.items()}
    result = operation.given(narrow).run()
    for name, each in wide.items():
        each.copy_(narrow[name])
    return wide.get("self", result)


def _is_whole(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and torch.equal(tensor, tensor.round())


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
