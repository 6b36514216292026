"""Tells from a traceback that a script needs what only a real GPU can do.

Nothing is refused beforehand, so a script that catches the error and does without goes on.
"""

import itertools
import re

from parity.core.wording import one_line

_PACKAGES = (
    "triton|apex|transformer_engine|flash_attn|xformers|liger_kernel|bitsandbytes|cupy|cutlass|"
    "deep_ep|deep_gemm|grouped_gemm|mamba_ssm|causal_conv1d|flashinfer|pynvml|amp_C"
)
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line \d+, in .*\n(?:\[rank\d+\]: )? {4}(?P<code>.*)')
_IN_A_PACKAGE = re.compile(rf"/({_PACKAGES})/")
_MISSING = re.compile(rf"(?:No module named|from) '((?:{_PACKAGES})[\w.]*|\w*_cuda)'")
_NO_KERNEL = re.compile(r"Could not run '([\w:.]+)' with arguments from the 'CPU' backend")
_EXTENSION = re.compile(
    r"CUDA_HOME|\bnvcc\b|\blib(cu|nv)\w*\.so|(must|to) be (a |on )?(CUDA|GPU)|is_cuda\(\)", re.I
)
_NO_CUDA = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|NCCL built in|only supported with GPUs"
    r"|Cannot access accelerator|linked with support for cuda|dummy base class|'_cuda_\w+'"
    r"|from the 'CUDA' backend"
)


def needed(exception: str, log: str) -> str:
    """What it is, or nothing if the exception has another cause. `log` holds its traceback."""
    before = log.rpartition(exception)[0].rpartition("Traceback (most recent call last)")[2]
    frames = list(_FRAME.finditer(before))
    if "NeedsGPUError" in exception:
        return exception.partition("NeedsGPUError: ")[2]
    if found := _MISSING.search(exception):
        name = re.search(r"cannot import name '(\w+)'", exception)
        return f"{found[1]}.{name[1]}" if name else found[1]
    for caller, frame in itertools.pairwise(frames):
        if package := _IN_A_PACKAGE.search(frame["file"]):
            kernel = re.search(r"(\w+)\[.*\]\(", caller["code"])
            if package[1] == "triton" and kernel:
                return f"the Triton kernel {kernel[1]}"
            return package[1] + _at(caller)
    if found := _NO_KERNEL.search(exception):
        return f"a GPU's kernel for {found[1]}"
    if _EXTENSION.search(exception):
        return f"a CUDA extension ({one_line(exception, 200)})"
    if _NO_CUDA.search(exception):
        own = [each for each in frames if not re.search(r"/(torch|parity)/", each["file"])]
        return f"CUDA itself{_at(own[-1]) if own else ''}"
    return ""


def _at(frame: re.Match[str]) -> str:
    return f", at `{one_line(frame['code'].strip(), 100)}`"
