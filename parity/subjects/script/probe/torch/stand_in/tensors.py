"""Keeps on the CPU each tensor that is sent to a GPU, and tells the script that it has arrived."""

import inspect
import sys
import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone
from parity.subjects.script.probe.torch.stand_in import callers, memory, torch_private
from parity.subjects.script.probe.torch.stand_in.draws import DRAWING, Draws
from parity.subjects.script.probe.torch.stand_in.machine import CPU, Machine, is_gpu
from parity.subjects.script.probe.torch.stand_in.patching import Function, around, with_arguments

_WHERE = {getattr(torch.Tensor, name).__get__: name for name in ("device", "is_cuda", "is_cpu")}
_SPECIAL = frozenset(
    "to _parse_to cpu cuda device type get_device pin_memory is_pinned record_stream".split()  # noqa: SIM905
)
_IN_PYTHON = frozenset(k for k, v in vars(torch.Tensor).items() if inspect.isfunction(v))
"""The compiler knows these as methods, and can't trace all of them as functions."""


def install(machine: Machine, draws: Draws) -> None:
    mode = _Placing(machine, draws)
    mode.__enter__()

    def within(plain: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch_private.is_active(mode):
            return plain(*args, **kwargs)
        with mode:
            return plain(*args, **kwargs)

    def start(plain: Function, thread: threading.Thread) -> None:
        run = thread.run
        thread.run = lambda: within(run)  # type: ignore[method-assign]
        plain(thread)

    # A mode is its thread's own, and is off inside a call that it handles, such as `backward`.
    around(threading.Thread, "start", start)
    around(torch.autograd, torch_private.RUNS_BACKWARD, within)
    torch_private.in_compiled_code(
        lambda caller: machine.in_use if callers.sees_gpu_tensors(caller) else None
    )
    with_arguments(torch_private.DeviceContext, "__init__", device=machine.place)
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, where: storage if is_gpu(where) else None
    )
    for kind in (torch.UntypedStorage, torch.TypedStorage):
        kind.cuda = lambda storage, *args, **kwargs: storage
    for kind in "Double Float Half BFloat16 Long Int Short Char Byte Bool".split():  # noqa: SIM905
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    around(torch, "set_default_tensor_type", lambda plain, t: plain(_cpu_type(t)))


@not_compiled_alone
def _cpu_type(kind: Any) -> Any:
    return kind.replace("torch.cuda.", "torch.") if isinstance(kind, str) else kind


@not_compiled_alone
def _names_the_cpu(args: Any, kwargs: Any) -> bool:
    device = kwargs.get("device", args[1] if len(args) > 1 else None)
    return isinstance(device, str | torch.device) and str(device) == "cpu"


def _traced(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    """In compiled code."""
    if name == "cuda":
        return args[0]
    if name == "record_stream":
        return None
    if name == "to" and len(args) > 1 and is_gpu(args[1]):
        args = (args[0], CPU, *args[2:])
    if is_gpu(kwargs.get("device")):
        kwargs = {**kwargs, "device": CPU}
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    if name in _IN_PYTHON and func is getattr(torch.Tensor, name):
        return getattr(args[0], name)(*args[1:], **kwargs)
    return func(*args, **kwargs)


class _Placing(TorchFunctionMode):
    """The compiler traces this too, for every operation."""

    def __init__(self, machine: Machine, draws: Draws) -> None:
        super().__init__()
        self._machine, self._draws = machine, draws

    @not_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_compiling():
            return _traced(name, func, args, kwargs)
        if name == "__get__":
            found = func(*args)
            if self._machine.in_use and func in _WHERE:
                return self._where(_WHERE[func], args[0], found, sys._getframe(1))
            return found
        if name in _SPECIAL:
            return self._special(name, func, args, kwargs, sys._getframe(1))
        if "device" in kwargs or "pin_memory" in kwargs or name in DRAWING:
            return self._made(name, func, args, kwargs)
        return func(*args, **kwargs)

    @not_compiled_alone
    def _where(self, name: str, tensor: torch.Tensor, found: Any, caller: Any) -> Any:
        """Where a result belongs is not followed, so all is on the GPU unless it is marked."""
        if not (callers.sees_gpu_tensors(caller) and tensor.is_cpu) or memory.is_on_host(tensor):
            return found
        gpu: Any = self._machine.in_use
        if name == "type":
            return found.replace("torch.", "torch.cuda.")
        return {"device": gpu, "is_cuda": True, "is_cpu": False, "get_device": gpu.index}[name]

    @not_compiled_alone
    def _special(self, name: str, func: Any, args: Any, kwargs: Any, caller: Any) -> Any:
        machine = self._machine
        if name == "device":
            is_index = len(args) == 1 and type(args[0]) is int
            return func("cuda", *args) if is_index else func(*args, **kwargs)
        if name == "record_stream":
            return None
        if name == "is_pinned":
            return memory.is_pinned(args[0])
        if name == "pin_memory":
            machine.note("pinned memory")
            return args[0] if memory.is_pinned(args[0]) else memory.pinned(args[0].clone())
        if name == "cpu" or (name == "to" and _names_the_cpu(args, kwargs)):
            found = func(*args, **kwargs)  # the script may keep it as a snapshot
            return (
                memory.fetched(found) if machine.in_use and callers.is_the_script(caller) else found
            )
        if name == "cuda":
            device = args[1] if len(args) > 1 else kwargs.get("device")
            layout = kwargs.get("memory_format", torch.preserve_format)
            args, kwargs = (
                (args[0], "cuda" if device is None else device),
                {"memory_format": layout},
            )
            name, func = "to", torch.Tensor.to
        if name in ("to", "_parse_to"):
            return self._moved(func, args, kwargs, at=int(name == "to"))
        if len(args) > 1 or kwargs:
            return func(*map(_cpu_type, args), **{k: _cpu_type(v) for k, v in kwargs.items()})
        return self._where(name, args[0], func(*args), caller) if machine.in_use else func(*args)

    @not_compiled_alone
    def _moved(self, func: Any, args: Any, kwargs: Any, at: int) -> Any:
        """`at` is where a device stands among the arguments."""
        device = kwargs.get("device", args[at] if len(args) > at else None)
        if not is_gpu(device):
            return func(*args, **kwargs)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self._machine.place(device)}
        else:
            args = (*args[:at], self._machine.place(device), *args[at + 1 :])
        moved = func(*args, **kwargs)
        # A loader fills its pinned buffer again while the batch is in use.
        return memory.on_gpu(moved.clone() if memory.is_on_host(moved) else moved)

    @not_compiled_alone
    def _made(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        device, pins = kwargs.get("device"), kwargs.get("pin_memory")
        if is_gpu(device):
            kwargs = {**kwargs, "device": self._machine.place(device)}
        if pins:
            self._machine.note("pinned memory")
            kwargs = {**kwargs, "pin_memory": False}
        with self._draws.for_call(name, device, [*args, *kwargs.values()]):
            made = func(*args, **kwargs)
        return memory.pinned(made) if pins else memory.on_gpu(made) if is_gpu(device) else made
