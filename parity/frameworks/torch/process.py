"""torch's global state: a `parity.frameworks.Process`."""

import sys

import torch


def configure() -> None:
    """Nothing to set."""


def can_fork() -> bool:
    """A rank has one thread and no accelerator, and both are settled by the import."""
    return torch.get_num_threads() == 1 and not torch.accelerator.is_available()


def settings() -> dict[str, object]:
    return {
        "dtype": torch.get_default_dtype(),
        "grad": torch.is_grad_enabled(),
        "matmul": torch.get_float32_matmul_precision(),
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
