"""Options for every program that jax compiles for a while, whoever has called `jax.jit`."""

import functools
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import jax
from jax._src import compiler

# At LLVM's higher levels this generator is the slower one on dropout's random numbers.
_OLDER_GENERATOR = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}


def compiling_quickly() -> AbstractContextManager[Any]:
    """With XLA's older generator of CPU code, which takes under half the time.

    The program is partitioned and fused as ever, and its sums round no worse.
    """
    real, ours = compiler.get_compile_options, _quick_options()
    if ours and jax.config.values["jax_disable_most_optimizations"]:
        ours = ours | {"xla_backend_optimization_level": 0}

    def options(*args: Any, env_options_overrides: Any = None, **kwargs: Any) -> Any:
        return real(*args, env_options_overrides=ours | (env_options_overrides or {}), **kwargs)

    return patch.object(compiler, "get_compile_options", options)


@functools.cache
def _quick_options() -> dict[str, int]:
    if jax.default_backend() != "cpu":
        return {}
    try:
        jax.jit(lambda: 0).lower().compile(_OLDER_GENERATOR)
    except jax.errors.JaxRuntimeError:  # an XLA that has only the newer one
        return {}
    return _OLDER_GENERATOR
