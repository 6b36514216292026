"""The private names of torch that the stand-ins need, but for autocast's."""

import abc
import sys
from types import ModuleType
from typing import Any

import torch
from torch.utils._device import DeviceContext

from parity.subjects.script.probe.torch.stand_in.patching import (
    Function,
    after_import,
    around,
    with_arguments,
)

__all__ = ["DeviceContext"]
RUNS_BACKWARD = "_engine_run_backward"


def is_active(mode: Any) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def called_while_tracing(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result` does, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def in_compiled_code(gpu_for: Function) -> None:
    """The compiler answers where a tensor is without asking a mode. Its tracer is like a frame."""

    def change(module: ModuleType) -> None:
        def answering(with_gpu: Function) -> Function:
            def answer(plain: Function, tensor: Any, tracer: Any) -> Any:
                gpu = gpu_for(tracer) if tensor.device == torch.device("cpu") else None
                return (
                    module.ConstantVariable.create(with_gpu(gpu)) if gpu else plain(tensor, tracer)
                )

            return answer

        around(module.TensorVariable, "method_attr_device", answering(lambda gpu: gpu))
        around(module.TensorVariable, "method_attr_is_cuda", answering(lambda gpu: True))

    after_import("torch._dynamo.variables.tensor", change)


def register(kind: type) -> None:
    """In torch 2.4, the compiler wants a stream or an event to be of an abstract class."""
    base = getattr(sys.modules.get("torch._streambase"), f"_{kind.__name__}Base", None)
    if isinstance(base, abc.ABCMeta):
        base.register(kind)


def install() -> None:
    # A build for CUDA names it as its accelerator, whether or not there is a GPU.
    around(torch._C, "_get_accelerator", lambda plain, *args, **kwargs: torch.device("cpu"))
    # The CPU lacks most kernels of attention that a script may insist on.
    around(torch._C, "_set_sdp_use_math", lambda plain, enabled: plain(True))
    # It only refuses SyncBatchNorm on the CPU.
    torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *args: None
    # Given a device, it calls a method that gloo lacks.
    for module in (torch.distributed, torch.distributed.distributed_c10d):
        with_arguments(module, "_coalescing_manager", device=lambda device: None)


def factor_of(op: Any) -> Any:
    """Of a `PREMUL_SUM`."""
    return op.__getstate__()[1]
