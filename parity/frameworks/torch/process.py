"""torch's global state: a `parity.frameworks.Process`."""

import sys

import torch

from parity.core.devices import allows_tf32, device


def configure() -> None:
    if device() == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allows_tf32()


def gpus() -> int:
    return torch.cuda.device_count()


def random_state() -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device() == "cuda" else [])]
    return [bytes(each.tolist()) for each in states]


def can_fork() -> bool:
    """A rank has one thread and no accelerator, and both are settled by the import."""
    return torch.get_num_threads() == 1 and not torch.accelerator.is_available()


def settings() -> dict[str, object]:
    backends, cuda = torch.backends, torch.backends.cuda
    # The older switches set these too, and raise if they are read once these have been set.
    precisions = [backends, cuda.matmul, backends.mkldnn, backends.mkldnn.matmul]
    precisions += [
        part for each in (backends.mkldnn, backends.cudnn) for part in (each.conv, each.rnn)
    ]
    attention = (cuda.flash_sdp_enabled, cuda.math_sdp_enabled, cuda.mem_efficient_sdp_enabled)
    return {
        "dtype": torch.get_default_dtype(),
        "grad": torch.is_grad_enabled(),
        "precision": [each.fp32_precision for each in precisions],
        "kernels": [backends.mkldnn.enabled, *(enabled() for enabled in attention)],
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "device": torch.get_default_device(),
        "subnormals": bool(torch.tensor(1e-40, dtype=torch.float32, device="cpu") * 2),
        "threads": torch.get_num_threads(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "anomaly": torch.is_anomaly_enabled(),
    }


def seed(seed: int) -> None:
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:  # for each kind of device that has not started, `manual_seed` would format the stack
        torch.default_generator.manual_seed(seed)


def clear() -> None:
    if "torch._dynamo" in sys.modules:  # it takes seconds to import
        torch.compiler.reset()
