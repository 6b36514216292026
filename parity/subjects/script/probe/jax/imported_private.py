"""What is done as a script imports jax, optax or Equinox.

A script on torch or Keras may import those too, so nothing is watched until there is optax.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from parity.subjects.script.probe import imports, template
from parity.subjects.script.probe.process import Process

_RELEASE = "0.10."
"""The one whose jaxprs the probe can rewrite."""
_DEVICES = "jax_num_cpu_devices"


def imported(module: ModuleType, process: Process) -> None:
    if not jax.__version__.startswith(_RELEASE):
        process.mark("other-jax")
    elif module is jax:
        _fix_devices(process.orders.jax_devices)
        _watch_gradients(process)
    elif module.__name__ == "optax":
        _calls(process).watch_optax(module)
        _begin(process)
    else:
        _calls(process).watch_apply_updates(module)


@functools.cache
def _calls(process: Process) -> Any:
    return importlib.import_module(f"{__package__}.calls").Calls(process)


def _fix_devices(count: int) -> None:
    """Whatever the script asks for. The option overrides `XLA_FLAGS`."""
    if not count:
        return
    update, fixed = jax.config.update, {_DEVICES: count, "jax_platforms": "cpu"}
    for name, value in fixed.items():
        update(name, value)
    jax.config.update = lambda name, value: update(name, fixed.get(name, value))


def _watch_gradients(process: Process) -> None:
    """`jax.grad` calls this too, as do the transforms of NNX and Equinox.

    It can't wait for optax: by then the script may have imported the name.
    """
    plain = jax.value_and_grad

    @functools.wraps(plain)
    def value_and_grad(
        fun: Callable[..., Any], argnums: Any = 0, *more: Any, **options: Any
    ) -> Any:
        differentiated = plain(fun, argnums, *more, **options)

        @functools.wraps(differentiated)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if "optax" not in sys.modules:
                return differentiated(*args, **kwargs)
            return _calls(process).differentiate(differentiated, argnums, args, kwargs)

        return watched

    jax.value_and_grad = vars(sys.modules["jax._src.api"])["value_and_grad"] = value_and_grad


def _begin(process: Process) -> None:
    def redraw() -> None:
        if process.orders.redrawn:
            jax.config.update("jax_random_seed_offset", 1)

    def once_imported() -> None:
        own.offer()
        process.begin()
        process.be_supervised()

    process.as_run_begins.append(redraw)
    process.mark("optax")
    if "torch" in sys.modules or "keras" in sys.modules:  # their probes make the template
        redraw()
        return
    (own := template.of_this_process()).offer()
    process.begin()
    if not (own.is_copy and imports.after_the_libraries(once_imported)):
        process.be_supervised()
