"""jax's global state: a `parity.frameworks.Process`."""

import os

import jax

from parity.core.axes import MAX_WORLD_SIZE
from parity.core.devices import allows_tf32, device
from parity.core.files.cache import cache_folder


def configure() -> None:
    if device() == "cuda" and not allows_tf32():
        jax.config.update("jax_default_matmul_precision", "highest")
    flagged = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not flagged and jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", MAX_WORLD_SIZE)
    if os.environ["KERAS_X64_MODE"] == "explicit_x64":
        # Keras would set it on import, and a job must not depend on whether one before it did that.
        jax.config.update("jax_explicit_x64_dtypes", "allow")
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def gpus() -> int:
    try:
        return len(jax.devices("cuda"))
    except RuntimeError:
        return 0


def can_fork() -> bool:
    return False


def settings() -> dict[str, object]:
    names = ["enable_x64", "default_matmul_precision", "disable_jit", "debug_nans"]
    names += ["default_prng_impl", "threefry_partitionable", "numpy_rank_promotion"]
    return {name: jax.config.values[f"jax_{name}"] for name in names}


def seed(seed: int) -> None:
    """jax has no random state of its own."""


def clear() -> None:
    """What jax has compiled goes with the function that it was compiled from."""
