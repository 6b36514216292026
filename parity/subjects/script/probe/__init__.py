"""What runs inside a script's own processes."""

import functools
import importlib
from types import ModuleType

from parity.subjects.script.probe.process import Process


@functools.cache
def this_process() -> Process:
    return Process()


def imported(module: ModuleType) -> None:
    """One of the modules that `sitecustomize` waits for has just been imported."""
    process = this_process()
    if module.__name__ == "keras":
        _watch_keras(process)
    elif module.__name__ in ("jax", "optax", "equinox"):
        importlib.import_module(f"{__name__}.jax.imported_private").imported(module, process)
    else:
        importlib.import_module(f"{__name__}.torch.patches").imported(module, process)


def _watch_keras(process: Process) -> None:
    from parity.subjects.script.probe import template
    from parity.subjects.script.probe.keras import trainer_private, watcher

    trainer_private.patch(watcher.Watcher(process))
    template.of_this_process().offer()
    process.begin()
    process.be_supervised()
    process.mark("keras")
