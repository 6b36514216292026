"""Builds a model that is larger than memory: its variables lie in temporary files.

They are ordinary tensors all the same, so whatever builds, loads or calls a model works unchanged.
"""

import mmap
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from tensor_parallel_keras import keras_private, spill
from tensor_parallel_keras.runtimes.torch import private


@contextmanager
def variables_in_files() -> Iterator[None]:
    def move(value: torch.Tensor) -> None:
        if value.device.type == "cpu" and value.nbytes >= mmap.PAGESIZE:
            stored = files.store(value.detach().contiguous().view(-1).view(torch.uint8).numpy())
            value.data = torch.frombuffer(stored, dtype=value.dtype).view(value.shape)

    with (
        closing(spill.Spill()) as files,
        spill.off_the_heap(),
        private.watching_variables(made=move, assigned=spill.release),
        keras_private.archives_through_disk(),
    ):
        yield
    spill.release()
