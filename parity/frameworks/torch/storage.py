"""Frees a tensor's memory and gives it back. The storage stays, so a view of it stays one."""

import numpy as np
import torch

from parity.frameworks.torch.tensors import viewing


def free(tensor: torch.Tensor) -> None:
    tensor.grad = None
    if (storage := tensor.untyped_storage()).resizable() and storage.nbytes() == tensor.nbytes:
        storage.resize_(0)


def refill(tensor: torch.Tensor, array: np.ndarray) -> None:
    if not (storage := tensor.untyped_storage()).nbytes():
        storage.resize_(tensor.nbytes)
    tensor.detach().copy_(viewing(array))
