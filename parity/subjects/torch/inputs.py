"""The subject's inputs and targets, as a flat batch."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from parity.core.arrays import is_float, is_whole
from parity.core.errors import CaseError
from parity.core.sides import GivenInputs
from parity.frameworks.torch.tensors import to_numpy
from parity.subjects.torch import TorchModule
from parity.subjects.torch.nesting import tensors_in


def argument_names(subject: TorchModule) -> tuple[str, ...]:
    """The inputs of a tuple take the names of `forward`'s arguments."""
    declared = inspect.signature(subject.module.forward).parameters.values()
    return tuple(each.name for each in declared if each.kind < each.VAR_POSITIONAL)


def by_name(given: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    if isinstance(given, torch.Tensor | np.ndarray):
        given = (given,)
    if not isinstance(given, tuple | list):
        raise CaseError(f"inputs= takes a tuple or a dict of arrays, not {type(given).__name__}")
    return {names[i] if i < len(names) else str(i): each for i, each in enumerate(given)}


def arguments_in(subject: TorchModule) -> dict[str, Any]:
    """The tensors among the inputs, by their names in a batch."""
    return tensors_in(by_name(subject.inputs, argument_names(subject)), "input")


def given_inputs(subject: TorchModule, dtype: torch.dtype) -> GivenInputs:
    """NumPy's float64 is taken for a default and not a choice: it becomes the module's dtype."""
    inputs = arguments_in(subject)
    batch = {}
    for name, value in (inputs | tensors_in(subject.target, "target")).items():
        array = np.array(value) if isinstance(value, np.ndarray) else to_numpy(value)
        if array.dtype == np.float64:
            array = to_numpy(torch.from_numpy(array).to(dtype))
        if is_float(array) and np.isnan(array).any():
            raise CaseError(f"{name} has NaN in it")
        batch[name] = array
    return GivenInputs(batch, frozenset(name for name in inputs if not is_whole(batch[name])))
