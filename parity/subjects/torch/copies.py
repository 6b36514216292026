"""Copies of a large module, which take memory only for the one that runs."""

import copy
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from parity.core import spill
from parity.frameworks.torch.tensors import viewing

Values = Mapping[str, np.ndarray]
"""Of parameters and buffers, by name."""


def assign(module: nn.Module, values: Values) -> None:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, array in values.items():
        tensor, value = tensors[name].detach(), viewing(array)
        # An expanded buffer can't be written to.
        if tensor.is_contiguous() or not torch.equal(tensor, value.to(tensor)):
            tensor.copy_(value)
        spill.release()


def park(module: nn.Module, values: Values) -> Values:
    """Has its parameters use those values that lie in a file, and returns those."""
    parked = {}
    for name, parameter in module.named_parameters():
        plain = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.is_contiguous()
        if plain and (array := spill.writable(values[name])) is not None:
            parameter.data, parked[name] = viewing(array), values[name]
    spill.trim_heap()
    return parked


def copy_of(module: nn.Module, parked: Values, in_float64: bool = False) -> nn.Module:
    """A deep copy, made without reading the parked parameters through the module."""
    made = {}
    for name, array in parked.items():
        parameter, value = module.get_parameter(name), viewing(array)
        dtype = torch.float64 if in_float64 and value.is_floating_point() else value.dtype
        made[id(parameter)] = nn.Parameter(value.to(dtype, copy=True), parameter.requires_grad)
        spill.release()
    copied = copy.deepcopy(module, made)
    return copied.double() if in_float64 else copied
