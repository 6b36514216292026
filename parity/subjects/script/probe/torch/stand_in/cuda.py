"""What `torch.cuda` and `torch.accelerator` say and do."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone
from parity.subjects.script.probe.torch.stand_in import callers, streams, torch_private
from parity.subjects.script.probe.torch.stand_in.machine import Machine, NeedsGPUError, is_gpu
from parity.subjects.script.probe.torch.stand_in.patching import Function, around

_ACCELERATOR = getattr(torch, "accelerator", None)
_MEMORY = 80 * 2**30
_PROPERTIES = SimpleNamespace(
    name="Stand-in for NVIDIA A100",  # scripts look a card's peak speed up by its name
    major=8,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    L2_cache_size=40 * 2**20,
    is_integrated=0,
    is_multi_gpu_board=0,
    gcnArchName="",
    uuid="stand-in",
)
_IDLE = """
    init _lazy_init synchronize empty_cache empty_host_cache ipc_collect set_stream
    set_sync_debug_mode set_per_process_memory_fraction reset_peak_memory_stats
    reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
    _record_memory_history _dump_snapshot _set_allocator_settings
"""
_ZERO = """
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached memory_usage device_memory_used utilization temperature power_draw clock_rate
"""


def install(machine: Machine, on_counting: Callable[[], None]) -> None:
    def count(caller: FrameType) -> int:
        if callers.is_the_script(caller):
            on_counting()
        return at_most_for(caller, machine.count())

    def select(device: Any) -> None:
        if is_gpu(device) and machine.index_of(device) >= 0:
            machine.current = machine.index_of(device)

    def gpu(caller: FrameType) -> torch.device | None:
        return torch.device("cuda") if machine.count() else None

    _answer("is_available", lambda caller: machine.count() > 0, to_torch=False)
    _answer("is_initialized", lambda caller: machine.in_use is not None, to_torch=False)
    _answer("device_count", count, to_torch=0)
    _answer("current_accelerator", gpu, to_torch=None)
    for name in ("current_device", "current_device_index", "current_device_idx"):
        _replace(name, lambda: machine.current)
    for name in ("set_device", "set_device_index", "set_device_idx"):
        _replace(name, lambda device: select(device))
    _select_within(machine, select)
    _describe(machine)
    _streams(machine)
    _refuse_graphs()
    _claim_a_version()


def at_most_for(caller: FrameType, count: int) -> int:
    """`Trainer` would take them all in one process, and multiply its batch by their number."""
    is_trainer = caller.f_globals.get("__name__") == "transformers.training_args"
    return min(count, 1) if is_trainer else count


def _replace(name: str, function: Function) -> None:
    """Wherever torch has that name. The compiler wants to tell them apart, so each gets a copy."""
    modules = (torch.cuda, torch.cuda.memory, _ACCELERATOR, getattr(_ACCELERATOR, "memory", None))
    for module in modules:
        if hasattr(module, name):
            code, cells = function.__code__, function.__closure__
            setattr(module, name, FunctionType(code, function.__globals__, name, None, cells))


def _answer(name: str, to_the_script: Callable[[FrameType], Any], to_torch: Any) -> None:
    def answer(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        return to_the_script(caller) if callers.sees_gpus(caller) else to_torch

    _replace(name, not_compiled_alone(answer))


def _giving(make: Callable[[], Any], note: Callable[[], None] = lambda: None) -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        note()
        return make()

    return not_compiled_alone(function)


def _select_within(machine: Machine, select: Callable[[Any], None]) -> None:
    def remember(self: Any, device: Any) -> None:
        self.idx = machine.index_of(device) if is_gpu(device) else -1

    def enter(self: Any) -> None:
        self.prev_idx = machine.current
        select(self.idx)

    kinds: list[Any] = [torch.cuda.device, getattr(_ACCELERATOR, "device_index", None)]
    for kind in filter(None, kinds):
        kind.__init__, kind.__enter__ = remember, enter
        kind.__exit__ = lambda self, *error: select(self.prev_idx)


def _describe(machine: Machine) -> None:
    for name in _IDLE.split():
        _replace(name, _giving(lambda: None))
    statistics: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(_ZERO.split(), int),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda: (_MEMORY, _MEMORY)),
        "memory_stats": lambda: collections.defaultdict(int),
        "memory_summary": str,
        "memory_snapshot": list,
    }
    for name, make in statistics.items():
        _replace(name, _giving(make, functools.partial(machine.note, "memory statistics")))
    cuda = torch.cuda
    cuda.get_device_properties = _giving(lambda: _PROPERTIES)
    cuda.get_device_name = _giving(lambda: _PROPERTIES.name)
    cuda.get_device_capability = _giving(lambda: (_PROPERTIES.major, _PROPERTIES.minor))
    for name in ("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"):
        _replace(name, _giving(lambda: True))
    cuda.is_current_stream_capturing = _giving(lambda: False)
    cuda.nccl.version = _giving(lambda: (2, 27, 0))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(cuda.nvtx, name, _giving(int))
    cuda.profiler.start = cuda.profiler.stop = _giving(lambda: None)
    cuda.cudart = _giving(lambda: SimpleNamespace(cudaProfilerStart=int, cudaProfilerStop=int))


def _streams(machine: Machine) -> None:
    note, default = functools.partial(machine.note, "streams and events"), streams.Stream()
    kinds: list[Any] = [streams.Stream, streams.Event]
    for kind in kinds:
        kind.__init__ = _giving(lambda: None, note)
        setattr(torch.cuda, kind.__name__, kind)
        torch_private.register(kind)
    # FSDP calls these on the CPU's streams, which lack them in torch 2.6.
    for name, make in (("record_event", torch.cpu.Event), ("wait_event", lambda: None)):
        if not hasattr(torch.cpu.Stream, name):
            setattr(torch.cpu.Stream, name, _giving(make))
    for name in ("current_stream", "default_stream"):
        _replace(name, _giving(lambda: default))
    torch.cuda.stream = _giving(contextlib.nullcontext)


def _refuse_graphs() -> None:
    def refuse(plain: Function, /, *args: Any, **kwargs: Any) -> None:
        raise NeedsGPUError("a CUDA graph")

    around(torch.cuda.CUDAGraph, "__new__", refuse)
    around(torch.cuda, "graph_pool_handle", refuse)
    around(torch.cuda, "make_graphed_callables", refuse)


def _claim_a_version() -> None:
    """transformers refuses `tf32` to a torch that was built without CUDA."""

    class Version(ModuleType):
        @property
        def cuda(self) -> str | None:
            return "12.8" if callers.sees_gpus(sys._getframe(1)) else None

    if torch.version.cuda is None:
        torch.version.__class__ = Version
