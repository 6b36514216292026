"""Puts the watcher in the way of what every torch training loop calls."""

import functools
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from parity.subjects.script.probe import imports, template
from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.torch import compiler_private as compiler
from parity.subjects.script.probe.torch import dropout_private as dropout
from parity.subjects.script.probe.torch import modes, stand_in, store_private
from parity.subjects.script.probe.torch.memory_private import Filling
from parity.subjects.script.probe.torch.runtimes_private import LOADS_OWN_VARIABLES
from parity.subjects.script.probe.torch.watcher import Watcher


@functools.cache
def _watcher(process: Process) -> Watcher:
    return Watcher(process)


def imported(module: ModuleType, process: Process) -> None:
    watcher = _watcher(process)
    if module.__name__ == "accelerate":
        if accelerator := vars(module).get("Accelerator"):  # or it is a module of the script's
            _after(accelerator, "gather_for_metrics", watcher.gathered_for_metrics)
        return
    if module is not torch:
        _around(module.FullyShardedDataParallel, "clip_grad_norm_", watcher.clip)
        policies = (vars(module).get(name) for name in ("MixedPrecision", "MixedPrecisionPolicy"))
        for policy in filter(None, policies):
            _after(
                policy,
                "__init__",
                lambda p: modes.widen_policy(p) if process.orders.float64 else None,
            )
        return
    _watch_calls(watcher)
    for name in ("__init__", "__setstate__"):  # the second is how a copy is made
        _after(torch.nn.Module, name, watcher.loop.census.add_module)
        _after(torch.optim.Optimizer, name, watcher.loop.optimizer_made)
    _after(torch.optim.lr_scheduler.LRScheduler, "__init__", watcher.loop.scheduler_made)
    _watch_optimizers(watcher)
    _around(torch.autograd, "backward", watcher.backward, pauses_compiled_code=True)
    _around(torch.autograd, "grad", watcher.grad)
    for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
        if hasattr(torch.nn.utils, name):  # the last came with 2.6
            _around(torch.nn.utils, name, watcher.clip)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _around(torch.nn.utils.clip_grad, name, watcher.clip)
    _watch_scalers(watcher)
    _around(torch, "save", watcher.save)
    if torch.distributed.is_available():
        _around(torch.distributed, "destroy_process_group", watcher.leave_group)
    watcher.loop.compiled.install()
    dropout.turn_off(watcher.saw_dropout)
    (own := template.of_this_process()).offer(compiler.MODULE)  # which any optimizer imports
    process.begin()
    stand_in.install(process)
    watcher.feeder.install()
    _around(torch, "use_deterministic_algorithms", (filling := Filling()).asked)
    process.as_training_begins += [filling.end, store_private.touch]

    @functools.cache
    def once_imported() -> None:
        own.offer()
        process.begin()
        _enter_modes(watcher, process)

    def before_a_weight(register: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        once_imported()  # a library may build a model as it is imported
        return register(*args, **kwargs)

    if own.is_copy and imports.after_the_libraries(once_imported):
        _around(torch.nn.Module, "register_parameter", before_a_weight)
    else:
        _enter_modes(watcher, process)


def _enter_modes(watcher: Watcher, process: Process) -> None:
    """All that differs from one run of a command to the next."""
    process.be_supervised()
    orders = process.orders
    needs_modes = orders.rounds or orders.float64 or orders.redrawn
    watcher.loop.compiled.is_off = orders.eager or needs_modes
    if needs_modes:
        compiler.run_eagerly()  # no mode reaches the operations of compiled code
    if orders.redrawn:
        _around(torch.nn.Module, LOADS_OWN_VARIABLES, modes.mark_loaded)
        modes.with_other_draws()
    if orders.float64:
        _around(torch, "load", modes.widen_loaded)
        _around(torch, "rms_norm", modes.keep_epsilon)
        watcher.loop.casts = modes.in_float64()


def _watch_calls(watcher: Watcher) -> None:
    plain = torch.nn.Module.__call__

    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiled():
            return plain(self, *args, **kwargs)
        return watcher.call(plain, self, args, kwargs)

    torch.nn.Module.__call__ = compiler.not_compiled_alone(call)


def _watch_optimizers(watcher: Watcher) -> None:
    tell = compiler.never_compiled(partial(watcher.before_optimizer))

    def before(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        return tell(optimizer, args, kwargs, _is_compiled())

    register_optimizer_step_pre_hook(compiler.not_compiled_alone(before))
    register_optimizer_step_post_hook(compiler.never_compiled(partial(watcher.after_optimizer)))


def _watch_scalers(watcher: Watcher) -> None:
    """A subclass, such as FSDP's, may have its own methods, which call none of its base's."""

    def watch(kind: type, **_: Any) -> None:
        if "step" in vars(kind):
            _around(kind, "step", watcher.scaler_step, pauses_compiled_code=True)
        if "scale" in vars(kind):
            _after(kind, "scale", watcher.loss_scaled, pauses_compiled_code=True)

    kinds = [torch.amp.GradScaler]
    for kind in kinds:
        watch(kind)
        kinds += kind.__subclasses__()
    torch.amp.GradScaler.__init_subclass__ = classmethod(watch)


@compiler.not_compiled_alone
def _is_compiled() -> bool:
    return torch.compiler.is_compiling() or compiler.inside_compiled_code()


def _around(
    owner: Any, name: str, wrapper: Callable[..., Any], pauses_compiled_code: bool = False
) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if _is_compiled():
            return function(*args, **kwargs)
        return wrapper(function, *args, **kwargs)

    compiler.not_compiled_alone(wrapped)
    setattr(owner, name, compiler.never_compiled(wrapped) if pauses_compiled_code else wrapped)


def _after(
    owner: type, name: str, see: Callable[[Any], None], pauses_compiled_code: bool = False
) -> None:
    def wrapper(function: Callable[..., Any], this: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = function(this, *args, **kwargs)
        see(this)
        return result

    _around(owner, name, wrapper, pauses_compiled_code)
