"""Process groups, meshes and wrappers that were meant for GPUs, on the CPU and over gloo."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from parity.subjects.script.probe.torch.stand_in import callers, collectives
from parity.subjects.script.probe.torch.stand_in.machine import CPU, Machine
from parity.subjects.script.probe.torch.stand_in.patching import (
    Function,
    after_import,
    around,
    with_arguments,
)


def install(machine: Machine) -> None:
    def over_gloo(backend: Any) -> Any:
        if "nccl" not in str(backend).lower() and "cuda:" not in str(backend):
            return backend
        machine.note("NCCL")
        return "gloo"

    def dropped(device: Any) -> None:
        for each in device if isinstance(device, list | tuple) else [device]:
            machine.place(each)

    def mesh_type(device_type: Any) -> Any:
        return "cpu" if machine.place(device_type) is CPU else device_type

    def options(given: Any) -> Any:
        return given if "Gloo" in type(given).__qualname__ else None

    def fsdp_imported(module: ModuleType) -> None:
        with_arguments(
            module.FullyShardedDataParallel,
            "__init__",
            device_id=lambda device: CPU if device is None else torch.device(machine.place(device)),
        )

    def on_one_device(plain: Function, /, *args: Any, **kwargs: Any) -> None:
        machine.note("DataParallel (on one device)")
        plain(*args, **kwargs)

    group = {"device_id": dropped, "pg_options": options}
    for module in (dist, distributed_c10d, device_mesh):
        with_arguments(
            module, "init_process_group", backend=lambda b: over_gloo(b or "gloo"), **group
        )
        with_arguments(module, "new_group", backend=over_gloo, **group)
        with_arguments(module, "barrier", device_ids=dropped)
    for name in ("__init__", "from_group"):
        with_arguments(device_mesh.DeviceMesh, name, device_type=mesh_type)
    ddp = torch.nn.parallel.DistributedDataParallel
    with_arguments(ddp, "__init__", device_ids=dropped, output_device=dropped)
    around(torch.nn.DataParallel, "__init__", on_one_device)
    after_import("torch.distributed.fsdp", fsdp_imported)
    after_import("deepspeed.accelerator.cpu_accelerator", _with_float16)
    dist.is_nccl_available = lambda: callers.sees_gpus(sys._getframe(1))
    if not hasattr(dist, "ProcessGroupNCCL"):
        dist.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {"Options": _Options})
    collectives.install(machine)


def _with_float16(module: ModuleType) -> None:
    """DeepSpeed takes its own code for the CPU, which refuses float16 where that is slow."""
    module.CPU_Accelerator.is_fp16_supported = lambda self: True


class _Options(SimpleNamespace):
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__(config=SimpleNamespace())
