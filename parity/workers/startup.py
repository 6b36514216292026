"""Import Keras on one backend, in the way that a worker needs it."""

import gc
import importlib
import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from parity import backends
from parity.axes import BACKENDS


class _Hidden(MetaPathFinder, Loader):
    """Fails the import of some packages, though not a mere search for them."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._packages else None

    def exec_module(self, module: ModuleType) -> None:
        raise ModuleNotFoundError(f"No module named {module.__name__!r}", name=module.__name__)


def start(backend: str) -> None:
    gc.disable()
    os.environ["KERAS_BACKEND"] = backend
    # Without this, jax and torch compute in float32 under a float64 policy.
    os.environ.setdefault("KERAS_X64_MODE", "explicit_x64")
    # Not by the number of workers: the order of a sum, and so every figure, would depend on that.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

    # Keras imports whatever else is installed, which costs seconds and memory. A case can still
    # import these itself.
    others = _Hidden(set(BACKENDS) - {backend})
    sys.meta_path.insert(0, others)
    try:
        import keras
        from keras.src.utils import module_utils

        _ = module_utils.tensorflow.available  # Keras remembers the answer
    finally:
        sys.meta_path.remove(others)
    keras.config.disable_traceback_filtering()
    keras.utils.disable_interactive_logging()
    importlib.import_module("tensor_parallel_keras")  # reserves the CPU devices
    backends.current().configure()
    gc.freeze()  # a full collection would otherwise walk a million objects that never die
    gc.enable()
