"""Chooses how an operation on split tensors runs: by its rule, or else on whole tensors."""

from typing import Any

import keras
import numpy as np
import torch

from tensor_parallel_keras.runtimes.torch import private
from tensor_parallel_keras.runtimes.torch.call import Call, Rule
from tensor_parallel_keras.runtimes.torch.moves import in_forward_pass, whole
from tensor_parallel_keras.runtimes.torch.rules import (
    axes,
    convolution,
    elementwise,
    products,
    views,
)
from tensor_parallel_keras.runtimes.torch.tensor import SplitTensor, SplitWeight

RULES: dict[str, Rule] = (
    axes.RULES | convolution.RULES | elementwise.RULES | products.RULES | views.RULES
)

# These concern the tensor itself, its shape or its place in autograd, and not its values.
_ABOUT_THE_TENSOR = frozenset(
    """
    __delete__ __hash__ __len__ __set__ _is_view dim element_size get_device
    is_complex is_contiguous is_floating_point is_inference is_signed ndimension nelement numel
    register_hook register_post_accumulate_grad_hook requires_grad_ result_type retain_grad size
    storage_offset stride
    """.split()  # noqa: SIM905
)
_COMPUTED_PROPERTIES = frozenset({"H", "T", "data", "imag", "mH", "mT", "real"})
# What autograd does to gradients on its own.
_BOOKKEEPING = frozenset({"add", "add_", "clone", "copy_", "detach", "new_empty_strided"})


def above_autograd(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
        if name not in _COMPUTED_PROPERTIES:
            return func(*args)
    # Under vmap torch refuses our moves, so the call is left to arrive beneath autograd.
    if name in _ABOUT_THE_TENSOR or private.inside_vmap():
        return func(*args, **kwargs)

    call = Call(name, func, args, kwargs)
    if any(isinstance(x, keras.Variable) for x in call.operands):
        call = call.map(lambda x: x.value if isinstance(x, keras.Variable) else x)
    if any(map(_is_gathered, call.operands)) and _only_reads(call):
        call = call.map(lambda x: whole(x) if _is_gathered(x) else x)
    return _run(call)


def beneath_autograd(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = Call(func.overloadpacket.__name__, func, args, kwargs)
    return _run(call) if call.name in _BOOKKEEPING else call.on_whole_tensors()


def _is_gathered(operand: Any) -> bool:
    return isinstance(operand, SplitWeight) and operand.gathered


def _only_reads(call: Call) -> bool:
    """False for an optimizer's work, and for whatever may change the weight through an alias."""
    computing = in_forward_pass() or torch.is_grad_enabled()
    return computing and call.target is None and call.name not in ("data", "detach")


def _run(call: Call) -> Any:
    rule = RULES.get(call.name)
    operands = call.operands
    # Rules find the tensor at the front and cut only tensors, so other spellings do without.
    usual = call.args and "out" not in call.kwargs
    if (
        rule
        and usual
        and any(isinstance(operand, SplitTensor) for operand in operands)
        and not any(isinstance(operand, np.ndarray) for operand in operands)
        and (result := rule(call)) is not NotImplemented
    ):
        return result
    return call.on_whole_tensors()
