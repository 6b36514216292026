"""The engines that come with the harness. An adapter's code is imported only in a worker."""

import importlib
from collections.abc import Callable
from typing import Any

from parity.engines import tensor_parallel
from parity.engines.base import Engine


def _later(module: str, function: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return getattr(importlib.import_module(f"parity.engines.{module}"), function)(*args)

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


ENGINES = {
    engine.name: engine
    for engine in (
        tensor_parallel.ENGINE,
        # On tensorflow, keras.distribution is a stub.
        Engine("keras-model-parallel", _later("model_parallel", "candidate"), ("jax", "torch")),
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
