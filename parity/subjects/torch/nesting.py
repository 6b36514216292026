"""Finds the tensors in tuples, dicts, dataclasses and transformers' `ModelOutput`."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch


def tensors_in(value: Any, name: str) -> dict[str, Any]:
    """Each tensor or array, as `name` or `name:KEY`."""
    if _is_a_leaf(value):
        return {name: value}
    found: dict[str, Any] = {}
    for key, part in _parts(value).items():
        found |= tensors_in(part, f"{name}:{key}")
    return found


def with_tensors(value: Any, name: str, new: Callable[[str, Any], Any]) -> Any:
    """The same nest, with `new(name, tensor)` in place of each tensor."""
    if _is_a_leaf(value):
        return new(name, value)
    old = _parts(value)
    parts = {key: with_tensors(part, f"{name}:{key}", new) for key, part in old.items()}
    if all(parts[key] is part for key, part in old.items()):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts.values())
    if not isinstance(value, Mapping):
        return dataclasses.replace(value, **parts)
    changed: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
    for key, part in parts.items():
        changed[key] = part
    return changed


def _is_a_leaf(value: Any) -> bool:
    """A script's probe uses this too, where there may be no NumPy."""
    return isinstance(value, (torch.Tensor, getattr(sys.modules.get("numpy"), "ndarray", ())))


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return {}
