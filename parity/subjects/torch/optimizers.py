"""Builds an optimizer from whatever the subject or the job gave."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from parity.core.axes import OPTIMIZERS, one_of
from parity.core.errors import CaseError, Skip
from parity.core.keys import Key
from parity.subjects.torch.hooks import call


def class_named(name: str) -> type[Optimizer]:
    classes = {each.lower(): getattr(torch.optim, each) for each in torch.optim.__all__}
    found = classes.get(name.lower())
    if isinstance(found, type):
        return found
    one_of("optimizer", name.lower(), OPTIMIZERS, CaseError)
    raise Skip(f"torch.optim has no {name}: pass the subject an optimizer= of your own")


def build(
    recipe: Any,
    module: nn.Module,
    parameters: Mapping[str, torch.Tensor],
    original: nn.Module,
    rate: float,
) -> Optimizer:
    """`parameters` are those of `module`, by the names that they have in `original`."""
    trainable = [each for each in module.parameters() if each.requires_grad]
    if isinstance(recipe, str):
        kind = class_named(recipe)
        if kind is torch.optim.Muon and any(each.ndim != 2 for each in trainable):
            raise Skip("torch.optim.Muon takes only matrices: pass an optimizer= of your own")
        return kind(trainable, lr=rate) if kind is torch.optim.SGD else kind(trainable)
    if isinstance(recipe, torch.optim.Optimizer):
        return _rebound(recipe, parameters, original)
    if not callable(recipe):
        raise CaseError("optimizer= takes a name, a class, or a function of the parameters")
    try:
        optimizer = call(recipe, parameters=trainable, module=module)
    except AttributeError as error:
        if error.obj is not trainable:
            raise
        optimizer = recipe(module)  # such as `lambda m: SGD(m.parameters())`
    if not hasattr(optimizer, "step"):
        raise CaseError(f"optimizer= returned {type(optimizer).__name__}, not an optimizer")
    return optimizer


def local(optimizer: Optimizer) -> Optimizer:
    """The one that has this rank's state: `ZeroRedundancyOptimizer` and its like wrap another."""
    found = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
    return found[0] if len(found) == 1 and not getattr(optimizer, "state", None) else optimizer


def owned(optimizer: Optimizer, parameters: Mapping[Key, torch.Tensor]) -> set[Key]:
    """The weights whose slots this rank keeps."""
    groups = getattr(local(optimizer), "param_groups", ())
    members = {id(each) for group in groups for each in group["params"]}
    return {key for key, each in parameters.items() if id(each) in members}


def slots_of(optimizer: Optimizer, parameters: Mapping[Key, torch.Tensor]) -> dict[Key, Any]:
    """The optimizer's tensors and numbers."""
    state = getattr(local(optimizer), "state", {})
    return {
        key.slot(str(slot)): value
        for key, parameter in parameters.items()
        for slot, value in state.get(parameter, {}).items()
        if isinstance(value, torch.Tensor | int | float)
    }


def _rebound(
    optimizer: Optimizer, parameters: Mapping[str, torch.Tensor], original: nn.Module
) -> Optimizer:
    """A fresh optimizer with the same groups, over another copy of the module."""
    names = {each: name for name, each in original.named_parameters()}
    if any(each not in names for group in optimizer.param_groups for each in group["params"]):
        raise CaseError("optimizer= holds parameters that are not the module's")
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [parameters[names[p]] for p in group["params"] if names[p] in parameters]}
        for group in optimizer.param_groups
    ]
    for group in groups:  # several weights may share a flat parameter
        group["params"] = list(dict.fromkeys(group["params"]))
    return type(optimizer)(groups)


def name_of(given: Any) -> str | None:
    """Of a subject's own optimizer, for the job's id."""
    if given is None or isinstance(given, str):
        return given and given.lower()
    kind = given if isinstance(given, type) else getattr(given, "func", type(given))
    is_class = isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    return kind.__name__.lower() if is_class else "custom"
