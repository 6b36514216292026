"""The GPUs that a process believes it has."""

import os
from typing import Any

import torch

from parity.subjects.script.orders import Orders
from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone
from parity.subjects.script.probe.torch.stand_in.torch_private import called_while_tracing

VISIBLE = "CUDA_VISIBLE_DEVICES"
CPU = torch.device("cpu")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


class NeedsGPUError(RuntimeError):
    """Its text names what has no stand-in. `running/gpu_only.py` knows the class by its name."""


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In the type that a GPU's kernel computes in."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def local_ranks() -> int:
    """How many a launcher has started on this host; 0 if there is none."""
    sizes = (os.environ.get(name, "") for name in (*_LOCAL_RANKS, "WORLD_SIZE"))
    return next((int(each) for each in sizes if each.isdecimal()), 0)


@not_compiled_alone
def is_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device == "cuda" or device.startswith("cuda:")
    return device.type == "cuda" if isinstance(device, torch.device) else type(device) is int


class Machine:
    def __init__(self, orders: Orders, stood_in: set[str]) -> None:
        self._orders, self.current = orders, 0
        self.note = called_while_tracing(not_compiled_alone(lambda what: stood_in.add(what)))
        """Is told what has been stood in for."""
        self.in_use: torch.device | None = None
        """The GPU that something was last put on."""

    def count(self) -> int:
        visible = os.environ.get(VISIBLE)
        if visible in ("", "-1"):
            return 0
        listed = visible.split(",") if visible and visible[0].isdecimal() else ()
        is_chosen = listed and not self._orders.reference
        return max(len(listed) if is_chosen else self._orders.gpus, local_ranks())

    def index_of(self, device: Any) -> int:
        index = device if device is None or type(device) is int else torch.device(device).index
        return self.current if index is None else index

    @not_compiled_alone
    def place(self, device: Any) -> Any:
        """Where something really goes that is sent to `device`."""
        if not is_gpu(device):
            return device
        if not torch.compiler.is_compiling():
            self.note("CUDA devices")
            self.in_use = torch.device("cuda", self.index_of(device))
        return CPU
