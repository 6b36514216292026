"""Tensors as bytes and back, without NumPy."""

import ctypes
import random
import zlib

import torch

from parity.frameworks.torch.dispatch_private import unobserved
from parity.frameworks.torch.ranks import local
from parity.subjects.script import pool
from parity.subjects.script.lines import Tensor
from parity.subjects.script.recording import Rank


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part as it is now: dense, on the CPU, and in memory of its own."""
    tensor = local(tensor.detach())
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    # Cloning also waits for a collective in flight.
    return tensor.clone(memory_format=torch.contiguous_format).cpu().resolve_conj().resolve_neg()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """As `copy_of`, for what is read at once: a tensor that is all that already is not copied."""
    with unobserved():
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_cpu
        if is_plain and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return tensor.detach() if tensor.data_ptr() else tensor.clone()
    return copy_of(tensor)


def largest(values: torch.Tensor) -> float:
    """The size of the largest of some floats, or NaN if one is."""
    with unobserved():
        return float(torch.stack(torch.aminmax(values)).abs().max())


def bytes_of(copy: torch.Tensor) -> memoryview:
    """Of what `dense` gives. They keep the tensor alive."""
    if not copy.numel():
        return memoryview(bytearray())
    if not copy.data_ptr():
        raise TypeError(f"the values of a {type(copy).__name__} can't be read")
    data = (ctypes.c_char * (copy.numel() * copy.element_size())).from_address(copy.data_ptr())
    vars(data)["owner"] = copy
    return memoryview(data).cast("B")


def checksum(tensor: torch.Tensor) -> int:
    return named(bytes_of(dense(tensor)))[0]


def named(data: memoryview) -> tuple[int, tuple[str, ...]]:
    """A checksum, and the names that its parts have in the pool if it is large."""
    if len(data) < pool.SMALLEST:
        return zlib.crc32(data), ()
    return zlib.crc32("".join(parts := pool.names_of(data)).encode()), parts


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def read(run: Rank | pool.Pool, line: Tensor) -> torch.Tensor:
    with unobserved():
        tensor = torch.empty(line.shape, dtype=getattr(torch, line.dtype), device="cpu")
        run.read_into(bytes_of(tensor), line)
        return tensor if line.times == 1 else tensor.mul_(line.times)


def nudged(tensor: torch.Tensor, size: float, seed: int) -> torch.Tensor:
    """Each entry times 1 ± size. The same seed with the size negated gives the opposite nudge."""
    with unobserved():
        draws = from_bytes(random.Random(seed).randbytes(tensor.numel()), torch.uint8) & 1
        factors = draws.to(tensor.dtype if tensor.element_size() > 2 else torch.float32)
        return ((factors * (2 * size) + (1 - size)).view(tensor.shape) * tensor).to(tensor.dtype)


def from_bytes(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype)
