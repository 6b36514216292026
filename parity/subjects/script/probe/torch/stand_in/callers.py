"""Who is asking. The script is told that it has GPUs, and torch, which does the work, is not."""

import sys
from types import FrameType

_KNOW_BETTER = frozenset(
    f"""
    {__name__.partition(".")[0]}
    torch torchvision torchaudio torchao keras deepspeed triton bitsandbytes xformers kernels
    """.split()
)
"""The probe itself, and libraries that have code for the CPU and kernels of their own for GPUs."""
_NEED_GPU_TENSORS = ("megatron",)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def sees_gpus(frame: FrameType) -> bool:
    is_launcher = frame.f_globals.get("__name__") == "torch.distributed.run"
    return is_launcher or package_of(frame) not in _KNOW_BETTER


def is_the_script(frame: FrameType) -> bool:
    """Any code that is not installed, or is of the package that `python -m` runs."""
    if (package := package_of(frame)) in _KNOW_BETTER or package == "importlib":
        return False
    main = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    is_installed = any(f"{each}-packages" in frame.f_code.co_filename for each in ("site", "dist"))
    return not is_installed or package in ("__main__", main.partition(".")[0])


def sees_gpu_tensors(frame: FrameType) -> bool:
    """Other libraries choose their kernels by where a tensor is, so they are told the truth."""
    return package_of(frame) in _NEED_GPU_TENSORS or is_the_script(frame)
