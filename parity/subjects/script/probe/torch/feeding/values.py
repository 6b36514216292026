"""Tensors, arrays and numbers as bytes, and their rows put together."""

import io
import json
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import torch

from parity.frameworks.torch.dispatch_private import unobserved
from parity.subjects.script.probe.torch import raw
from parity.subjects.torch.nesting import tensors_in, with_tensors

Encoded = tuple[str, list[int], bytes]
"""A dtype, with its library before it; a shape; and the entries."""
Rows = tuple[Any, slice]
"""A nest of tensors, and the rows that are wanted of it."""


def encoded(value: Any) -> Encoded | None:
    """None if it is not made of numbers."""
    if type(value) in (int, float):
        return "python", [], json.dumps(value).encode()
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta:
        with unobserved():
            return str(value.dtype), list(value.shape), bytes(raw.bytes_of(raw.copy_of(value)))
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
        return f"numpy.{value.dtype.name}", list(value.shape), value.tobytes()
    return None


def decoded(dtype: str, shape: Sequence[int], data: bytes) -> Any:
    library, _, name = dtype.partition(".")
    if library == "python":
        return json.loads(data)
    if library == "numpy":
        return sys.modules["numpy"].frombuffer(bytearray(data), name).reshape(shape)[()]
    with unobserved():
        return raw.from_bytes(data, getattr(torch, name)).view(tuple(shape))


class _Pickler(pickle.Pickler):
    """Equal values give equal bytes, and a view leaves the rest of its data set behind."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not value.requires_grad and (found := encoded(value)):
            return decoded, found
        return NotImplemented


def pickled(value: Any) -> bytes:
    """Empty if that can't be done."""
    pickler = _Pickler(file := io.BytesIO())
    pickler.fast = True  # no references back, which would depend on what is the same object
    try:
        pickler.dump(value)
    except Exception:
        return b""
    return file.getvalue()


def tensors_of(nest: Any) -> dict[str, torch.Tensor]:
    return {k: v for k, v in tensors_in(nest, "").items() if isinstance(v, torch.Tensor)}


def rows_in(nest: Any) -> int:
    return next((len(each) for each in tensors_of(nest).values() if each.ndim), 1)


def joined(pieces: Sequence[Rows]) -> Any:
    """The first nest, with the rows of all in each tensor that has rows."""
    first, leaves = pieces[0][0], [(tensors_of(nest), rows) for nest, rows in pieces]

    def join(name: str, own: Any) -> Any:
        if not isinstance(own, torch.Tensor) or own.shape[:1] != (rows_in(first),):
            return own
        return torch.cat([each[name][rows] for each, rows in leaves])

    return with_tensors(first, "", join)


def laid_over(whole: Any, pieces: Sequence[Rows]) -> Any:
    """`whole` with their rows in place of its own. Where they are shorter, its padding stays."""
    total, leaves = rows_in(whole), [(tensors_of(nest), rows) for nest, rows in pieces]

    def lay(name: str, own: Any) -> Any:
        if not isinstance(own, torch.Tensor) or own.shape[:1] != (total,):
            return own
        blocks = [each[name][rows] for each, rows in leaves]
        places = (own := own.clone()).split([len(each) for each in blocks])
        for block, place in zip(blocks, places, strict=True):
            ends = [tuple(slice(size) for size in block.shape)]
            ends.append(tuple(slice(-size, None) for size in block.shape))
            place[max(ends, key=lambda end: int((place[end] == block).sum()))] = block
        return own

    return with_tensors(whole, "", lay)
