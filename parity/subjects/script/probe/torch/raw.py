"""Tensors as bytes and back, without NumPy."""

import ctypes
import random
import zlib

import torch

from parity.frameworks.torch.dispatch_private import unobserved
from parity.frameworks.torch.ranks import local
from parity.subjects.script.lines import Tensor
from parity.subjects.script.recording import Rank


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part as it is now: dense, on the CPU, and in memory of its own."""
    tensor = local(tensor.detach())
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    # Cloning also waits for a collective in flight.
    return tensor.clone(memory_format=torch.contiguous_format).cpu().resolve_conj().resolve_neg()


def bytes_of(copy: torch.Tensor) -> memoryview:
    """Of what `copy_of` gives. They keep the tensor alive."""
    if not copy.numel():
        return memoryview(b"")
    if not copy.data_ptr():
        raise TypeError(f"the values of a {type(copy).__name__} can't be read")
    data = (ctypes.c_char * (copy.numel() * copy.element_size())).from_address(copy.data_ptr())
    vars(data)["owner"] = copy
    return memoryview(data)


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(bytes_of(copy_of(tensor)))


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def read(run: Rank, line: Tensor) -> torch.Tensor:
    with unobserved():
        return from_bytes(run.read_bytes(line), getattr(torch, line.dtype)).view(line.shape)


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
