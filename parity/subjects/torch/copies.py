"""Copies of a large module, which take memory only for the one that runs."""

import copy
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import nn

from parity.core import spill
from parity.frameworks.torch.tensors import viewing

Values = Mapping[str, np.ndarray]
"""Of parameters and buffers, by name."""


def assign(module: nn.Module, values: Iterable[tuple[str, np.ndarray]]) -> None:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, array in values:
        tensor, value = tensors[name].detach(), viewing(array)
        # An expanded buffer can't be written to.
        if tensor.is_contiguous() or not torch.equal(tensor, value.to(tensor)):
            tensor.copy_(value)
        spill.release()


def park(module: nn.Module, values: Values) -> Values:
    """Has its parameters use those values that lie in a file, and returns those."""
    plain = {
        name: each
        for name, each in module.named_parameters()
        if type(each) is nn.Parameter and each.is_cpu and each.is_contiguous()
    }
    parked = spill.writable({name: values[name] for name in plain})
    for name, array in parked.items():
        plain[name].data = viewing(array)
    spill.trim_heap()
    return {name: values[name] for name in parked}


def copy_of(
    module: nn.Module, parked: Values, in_float64: bool, in_files: bool = False
) -> nn.Module:
    """A deep copy, made without reading the parked parameters through the module.

    With `in_files` they stay where they lie, so that a rank can cut its shards from a module that
    it could not hold.
    """
    made, mapped = {}, spill.writable(parked) if in_files else {}
    for name, array in parked.items():
        parameter, value = module.get_parameter(name), viewing(mapped.get(name, array))
        dtype = torch.float64 if in_float64 and value.is_floating_point() else value.dtype
        value = value.to(dtype, copy=name not in mapped)
        made[id(parameter)] = nn.Parameter(value, parameter.requires_grad)
        spill.release()
    copied = copy.deepcopy(module, made)
    return copied.double() if in_float64 else copied
