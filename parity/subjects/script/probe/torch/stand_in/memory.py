"""Marks memory whose place is known: pinned, fetched to the CPU, or on a GPU. Views share it."""

import weakref
from typing import Any

import torch

from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone
from parity.subjects.script.probe.torch.runtimes_private import is_real

_pinned: "weakref.WeakSet[Any]" = weakref.WeakSet()
_on_host: "weakref.WeakSet[Any]" = weakref.WeakSet()
_on_gpu: "weakref.WeakSet[Any]" = weakref.WeakSet()


@not_compiled_alone
def _storage(value: Any) -> Any:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage() if is_plain and is_real(value) else None


@not_compiled_alone
def _marked(marks: "weakref.WeakSet[Any]", value: Any) -> Any:
    if (storage := _storage(value)) is not None:
        marks.add(storage)
    return value


@not_compiled_alone
def pinned(value: Any) -> Any:
    return _marked(_pinned, _marked(_on_host, value))


@not_compiled_alone
def fetched(value: Any) -> Any:
    """A copy, as if it came from a GPU."""
    if _storage(value) is None or is_on_host(value):
        return value
    return _marked(_on_host, value.clone())


@not_compiled_alone
def is_on_host(value: Any) -> bool:
    return bool(_on_host) and _storage(value) in _on_host


@not_compiled_alone
def on_gpu(value: Any) -> Any:
    return _marked(_on_gpu, value)


@not_compiled_alone
def is_pinned(value: Any) -> bool:
    return bool(_pinned) and _storage(value) in _pinned


def is_on_gpu(value: Any) -> bool:
    return _storage(value) in _on_gpu
