"""The engines that come with the harness. An adapter's code is imported only in a worker."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from parity.subjects.keras.engine import Engine


def _later(module: str, function: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return getattr(importlib.import_module(f"parity.adapters.{module}"), function)(*args)

    return call


def _strategy(name: str, module: str, function: str, ranks: bool = True) -> Engine:
    return Engine(
        name,
        _later(module, function),
        backends=("tensorflow",),
        ranks=ranks,
        splits_batch=True,
        explain=_later("data_parallel", "explain"),
    )


_TENSOR_PARALLEL = Engine(
    "tensor-parallel",
    _later("tensor_parallel", "candidate"),
    reproduces_draws=True,
    dense_gradients=True,
    checkpoints=True,
    runs_own_steps=True,
    cannot_compile=("tensorflow", "torch"),
    any_mesh=("jax", "torch"),
)

ENGINES = {
    engine.name: engine
    for engine in (
        _TENSOR_PARALLEL,
        replace(_TENSOR_PARALLEL, name="tensor-parallel-exact", exact=True, any_mesh=()),
        # On tensorflow, keras.distribution is a stub.
        Engine(
            "keras-model-parallel",
            _later("model_parallel", "candidate"),
            backends=("jax", "torch"),
            any_mesh=("jax", "torch"),
        ),
        Engine(
            "keras-data-parallel",
            _later("keras_data_parallel", "candidate"),
            backends=("jax", "torch"),
            splits_batch=True,
            explain=_later("keras_data_parallel", "explain"),
        ),
        _strategy("mirrored", "strategies", "mirrored"),
        _strategy("one-device", "strategies", "one_device", ranks=False),
        _strategy("central-storage", "strategies", "central_storage"),
        _strategy("multi-worker", "multi_worker", "candidate"),
        Engine("jit", _later("jit", "candidate"), ranks=False, mode="eager"),
        Engine(
            "cross-backend",
            _later("cross_backend", "candidate"),
            ranks=False,
            other_backend=True,
            explain=_later("cross_backend", "explain"),
        ),
    )
}
