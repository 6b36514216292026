"""Marks the memory that was pinned, or was made on a GPU or sent there. Views share the mark."""

import weakref
from typing import Any

import torch

from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone
from parity.subjects.script.probe.torch.runtimes_private import is_real

_pinned: "weakref.WeakSet[Any]" = weakref.WeakSet()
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
    return _marked(_pinned, value)


@not_compiled_alone
def on_gpu(value: Any) -> Any:
    return _marked(_on_gpu, value)


@not_compiled_alone
def is_pinned(value: Any) -> bool:
    return bool(_pinned) and _storage(value) in _pinned


def is_on_gpu(value: Any) -> bool:
    return _storage(value) in _on_gpu
