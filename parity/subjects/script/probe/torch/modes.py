"""The run modes that last for a script's whole process: in float64, and with new draws."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parity.frameworks.torch.dispatch_private import InPlaceOfEachOperation, Operation, tree_leaves
from parity.frameworks.torch.exact import WIDER, Widening
from parity.subjects.script.marks import LOADED, UNINITIALISED
from parity.subjects.script.orders import Orders

_ONLY_ALLOCATE = frozenset({"empty", "empty_like", "empty_strided", "new_empty"})


def enter(orders: Orders, is_training: Callable[[], bool]) -> set[str]:
    """Until training begins, memory that is allocated and not filled gets a mark.

    Returns the set that fills with the types that the script casts to.
    """
    widening = Widening(strict=False)
    run = widening if orders.float64 else Operation.run

    def marking(operation: Operation) -> Any:
        if orders.redrawn and operation.is_random:
            run(operation)
        result = run(operation)
        if operation.name in _ONLY_ALLOCATE and not is_training():
            _fill(result, UNINITIALISED)
        return result

    if orders.float64:
        torch.set_default_dtype(torch.float64)
        torch.set_default_dtype = lambda dtype: None
        nn.modules.module.register_module_parameter_registration_hook(
            lambda module, name, parameter: _widen_in_place(parameter)
        )
    if orders.float64 or orders.redrawn:
        InPlaceOfEachOperation(marking).__enter__()
    return widening.casts


def widen_loaded(load: Callable[..., Any], *args: Any, **options: Any) -> Any:
    for each in tree_leaves(result := load(*args, **options)):
        _widen_in_place(each.double() if isinstance(each, nn.Module) else each)
    return result


def mark_uninitialised(to_empty: Callable[..., Any], module: nn.Module, **options: Any) -> Any:
    """In every run, since freed memory often holds just the values that were to be there."""
    result, recurse = to_empty(module, **options), options.get("recurse", True)
    for each in (*module.parameters(recurse), *module.buffers(recurse)):
        _fill(each.data, UNINITIALISED)
    return result


def mark_loaded(
    load: Callable[..., Any], module: nn.Module, state: Any, prefix: str, *args: Any
) -> Any:
    """What comes from a file is not drawn at random, even if the script has made that file."""
    result = load(module, state, prefix, *args)
    for name, each in (*module.named_parameters("", False), *module.named_buffers("", False)):
        if prefix + name in state:
            _fill(each.data, LOADED)
    return result


def widen_policy(policy: Any) -> None:
    """FSDP checks that its tensors have the types that its mixed-precision policy names."""
    for each in dataclasses.fields(policy):
        if isinstance(dtype := getattr(policy, each.name), torch.dtype):
            object.__setattr__(policy, each.name, WIDER.get(dtype, dtype))


def _widen_in_place(value: Any) -> None:
    """What was read from a file has been through no operation."""
    if type(value) in (torch.Tensor, nn.Parameter) and value.dtype in WIDER:
        value.data = value.data.to(WIDER[value.dtype])


def _fill(tensor: torch.Tensor, mark: float) -> None:
    if tensor.is_floating_point() and tensor.layout == torch.strided:
        tensor.fill_(mark)
