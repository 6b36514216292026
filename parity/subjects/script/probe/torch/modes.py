"""The run modes that last for a script's whole process: in float64, and with new draws."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parity.frameworks.torch.dispatch_private import InPlaceOfEachOperation, Operation, tree_leaves
from parity.frameworks.torch.exact import WIDER, Widening
from parity.subjects.script.orders import LOADED

_modes: list[InPlaceOfEachOperation] = []
"""Older releases of torch free a mode that nothing else holds, as they take it off their stack."""


def in_float64() -> set[str]:
    """Returns the set that fills with the types that the script casts to."""
    torch.set_default_dtype(torch.float64)
    torch.set_default_dtype = lambda dtype: None
    nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, parameter: _widen_in_place(parameter)
    )
    _for_good(widening := Widening(strict=False))
    return widening.casts


def with_other_draws() -> None:
    def run(operation: Operation) -> Any:
        if operation.is_random:
            operation.run()
        return operation.run()

    _for_good(run)


def _for_good(run: Callable[[Operation], Any]) -> None:
    _modes.append(mode := InPlaceOfEachOperation(run))
    mode.__enter__()


def keep_epsilon(
    rms_norm: Callable[..., Any], x: Any, shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    """Its default is the eps of the type that it computes in, which is float32 for 16 bits too."""
    return rms_norm(x, shape, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def widen_loaded(load: Callable[..., Any], *args: Any, **options: Any) -> Any:
    for each in tree_leaves(result := load(*args, **options)):
        _widen_in_place(each.double() if isinstance(each, nn.Module) else each)
    return result


def mark_loaded(
    load: Callable[..., Any], module: nn.Module, state: Any, prefix: str, *args: Any
) -> Any:
    """What comes from a file is not drawn at random, even if the script has made that file."""
    result = load(module, state, prefix, *args)
    for name, each in (*module.named_parameters("", False), *module.named_buffers("", False)):
        if prefix + name in state and each.is_floating_point():
            each.data.fill_(LOADED)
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
