"""Which device a worker computes on. Its environment says so before any framework is imported."""

import os

_VARIABLE = "PARITY_WORKER_DEVICE"


def environment(device: str, tf32: bool = False) -> dict[str, str]:
    """For a new worker. Those that it starts inherit it."""
    chosen = {_VARIABLE: device, "JAX_PLATFORMS": device, "KERAS_TORCH_DEVICE": device}
    if device == "cpu":
        return chosen | {"CUDA_VISIBLE_DEVICES": ""}
    return chosen | {
        "JAX_PLATFORMS": "cuda,cpu",  # the first is the default
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "NCCL_SOCKET_IFNAME": "lo",
        "PARITY_WORKER_TF32": "1" if tf32 else "",
    }


def device() -> str:
    return os.environ.get(_VARIABLE, "cpu")


def allows_tf32() -> bool:
    """It has the precision of 16 bits, and TensorFlow, jax and cuDNN use it unless told not to."""
    return bool(os.environ.get("PARITY_WORKER_TF32"))
