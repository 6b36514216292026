"""CUDA's autocast and loss scaling, on the CPU.

The flags of both devices are set, so whoever asks about either is told the same. The CPU's autocast
leaves out many operations that CUDA's casts, so those get kernels here.
"""

import functools
from typing import Any

import torch
import torch.utils.checkpoint
from torch.amp import autocast_mode

from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone
from parity.subjects.script.probe.torch.stand_in.machine import Machine, is_gpu
from parity.subjects.script.probe.torch.stand_in.patching import Function, around, with_arguments

_KEY = torch._C.DispatchKey.AutocastCPU
_POLICIES = {  # as in ATen/autocast_mode.h
    "lower": """
        addmv addr chain_matmul convolution einsum gru_cell linalg_multi_dot lstm_cell mv
        rnn_relu_cell rnn_tanh_cell
    """,
    "float32": """
        acos asin cosh cosine_similarity dist erfinv exp expm1 frobenius_norm.dim group_norm
        layer_norm log log10 log1p log2 logsumexp native_layer_norm norm.Scalar norm.ScalarOpt_dim
        nuclear_norm nuclear_norm.dim pdist pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
        reciprocal renorm rms_norm rsqrt sinh softplus tan upsample_bicubic2d upsample_bilinear2d
        upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_trilinear3d
    """,
    "float32 unless told": """
        cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm
        log_softmax.int softmax.int sum sum.dim_IntList
    """,
    "widest": "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot",
}


def install(machine: Machine) -> None:
    def enter(plain: Function, self: Any) -> Any:
        was_on = torch.is_autocast_enabled("cuda")
        entered = plain(self)
        other = {"cuda": "cpu", "cpu": "cuda"}.get(self.device)
        if other and (was_on or torch.is_autocast_enabled("cuda")):
            machine.note("autocast")
            _kernels()
            self.other_before = (other, *_state(other))
            _set_state(other, *_state(self.device))
        return entered

    def leave(plain: Function, self: Any, *error: Any) -> Any:
        if before := vars(self).pop("other_before", None):
            _set_state(*before)
        return plain(self, *error)

    def scaled_on(device: Any) -> Any:
        return "cpu" if is_gpu(device) else device

    def scale(plain: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if machine.in_use and scaler.is_enabled():
            machine.note("GradScaler")
        return plain(scaler, *args, **kwargs)

    def recomputed_on(plain: Function, *args: Any) -> Any:
        """A recomputation takes up the autocast of this device."""
        return "cuda" if torch.is_autocast_enabled("cuda") else plain(*args)

    around(torch.utils.checkpoint, "_infer_device_type", recomputed_on)
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    around(torch.autocast, "__enter__", enter)
    around(torch.autocast, "__exit__", leave)
    with_arguments(autocast_mode, "_cast", device_type=scaled_on)  # for `custom_fwd`
    with_arguments(torch.amp.GradScaler, "__init__", device=scaled_on)
    around(torch.amp.GradScaler, "scale", scale)


@not_compiled_alone
def _state(device: str) -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


@not_compiled_alone
def _set_state(device: str, enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype)


@functools.cache
@torch._disable_dynamo
def _kernels() -> torch.library.Library:
    """They last as long as the library."""
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for policy, names in _POLICIES.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
            is_cast = operator and has_kernel(f"aten::{name}", "AutocastCUDA")
            if is_cast and not has_kernel(f"aten::{name}", _KEY):
                library.impl(name, _kernel(operator, policy), _KEY.name)
    return library


def _kernel(operator: Any, policy: str) -> Function:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        is_on = torch.is_autocast_enabled("cuda")
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
            if is_on and (dtype := _dtype_for(policy, args, kwargs)):
                args = _cast(args, dtype)
            return operator(*args, **kwargs)

    return not_compiled_alone(kernel)


@not_compiled_alone
def _dtype_for(policy: str, args: Any, kwargs: Any) -> torch.dtype | None:
    if policy == "float32 unless told":
        is_told = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
        return None if is_told else torch.float32
    if policy == "widest":
        is_wide = any(getattr(each, "dtype", None) == torch.float32 for each in args)
        return torch.float32 if is_wide else None
    return torch.float32 if policy == "float32" else torch.get_autocast_dtype("cpu")


@not_compiled_alone
def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.to(dtype) if is_float and value.dtype != torch.float64 else value
