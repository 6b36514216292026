"""The forms of collectives that NCCL takes and gloo does not, made of those that it does."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from parity.subjects.script.probe.torch.stand_in import torch_private
from parity.subjects.script.probe.torch.stand_in.machine import Machine
from parity.subjects.script.probe.torch.stand_in.patching import Function, around

_AVERAGES = torch.__version__ >= (2, 13)
"""Whether gloo is known to take `ReduceOp.AVG`."""


class _Work:
    """A collective with something left to do once it has ended."""

    def __init__(self, work: Any, result: Any, then: Callable[[], Any] = lambda: None) -> None:
        self._work, self._result, self._then = work, result, then

    def wait(self, timeout: Any = None) -> bool:
        if self._work is not None:
            self._work.wait()
            self._work = None
            with torch.no_grad():
                self._then()
        return True

    is_completed = wait

    def get_future(self) -> torch.futures.Future:
        self.wait()
        (future := torch.futures.Future()).set_result(self._result)
        return future


def install(machine: Machine) -> None:
    forms: dict[Function, str] = {
        _all_reduce: "all_reduce",
        _reduce: "reduce",
        _reduce_scatter: "reduce_scatter",
        _reduce_scatter_single: "reduce_scatter_tensor reduce_scatter_single _reduce_scatter_base",
        _all_gather: "all_gather",
        _all_gather_single: "all_gather_into_tensor all_gather_single _all_gather_base",
        _all_to_all: "all_to_all",
    }
    for form, names in forms.items():
        for name in names.split():
            around(dist, name, _as_nccl(machine, form))


def _as_nccl(machine: Machine, form: Function) -> Function:
    """A form is given the plain function and all its arguments but `async_op`, in their order."""

    def call(plain: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not machine.in_use:
            return plain(*args, **kwargs)
        given = _signature(plain).bind(*args, **kwargs)
        given.apply_defaults()
        is_async = given.arguments.pop("async_op")
        if dist.get_rank(given.arguments["group"]) < 0:
            return plain(*args, **kwargs)
        work = form(functools.partial(plain, async_op=is_async), *given.arguments.values())
        if is_async or work is None:
            return work
        work.wait()
        return None

    return call


_signature = functools.cache(inspect.signature)


def _summing(op: Any, group: Any) -> tuple[Any, Any]:
    """The operation for gloo, and a factor for what goes into it, if it needs one."""
    if op == dist.ReduceOp.PREMUL_SUM:
        return dist.ReduceOp.SUM, torch_private.factor_of(op)
    if op == dist.ReduceOp.AVG and not _AVERAGES:
        return dist.ReduceOp.SUM, 1 / dist.get_world_size(group)
    return op, None


def _all_reduce(plain: Function, tensor: torch.Tensor, op: Any, group: Any) -> Any:
    op, factor = _summing(op, group)
    if factor is not None:
        tensor.detach().mul_(factor)
    return plain(tensor, op, group)


def _reduce(
    plain: Function, tensor: torch.Tensor, dst: Any, op: Any, group: Any, *group_dst: Any
) -> Any:
    """gloo leaves partial sums on the other ranks."""
    within = group_dst[0] if dst is None else None
    if (dist.get_rank() != dst) if within is None else (dist.get_rank(group) != within):
        tensor = tensor.detach().clone()
    op, factor = _summing(op, group)
    if factor is not None:
        tensor.detach().mul_(factor)
    return plain(tensor, dst, op, group, **({} if within is None else {"group_dst": within}))


def _reduce_scatter_single(
    plain: Function, output: torch.Tensor, whole: torch.Tensor, op: Any, group: Any
) -> Any:
    """NCCL minds only the numbers of entries, and its work has a future."""
    op, factor = _summing(op, group)
    whole = whole.detach().reshape(-1)
    if not output.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    work = plain(output.detach().view(-1), whole if factor is None else whole * factor, op, group)
    return work and _Work(work, [output])


def _reduce_scatter(
    plain: Function, output: torch.Tensor, parts: list[torch.Tensor], op: Any, group: Any
) -> Any:
    """The parts may differ in size."""
    whole = torch.cat([each.detach().reshape(-1) for each in parts])
    own = whole.split([each.numel() for each in parts])[dist.get_rank(group)]
    work = dist.all_reduce(whole, op, group, async_op=True)
    return _Work(work, [output], lambda: output.copy_(own.view(output.shape)))


def _all_gather_single(plain: Function, output: torch.Tensor, own: torch.Tensor, group: Any) -> Any:
    if output.shape[1:] == own.shape[1:] and output.ndim == own.ndim > 0:
        return plain(output.detach(), own.detach(), group)
    work = plain(output.detach().view(-1), own.detach().reshape(-1), group)
    return work and _Work(work, [output])


def _all_gather(plain: Function, outputs: list[torch.Tensor], own: torch.Tensor, group: Any) -> Any:
    if all(each.shape == own.shape for each in outputs):
        return plain([each.detach() for each in outputs], own.detach(), group)
    return _all_to_all(plain, outputs, [own] * len(outputs), group)


def _all_to_all(
    plain: Function, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any
) -> Any:
    """The tensors may differ in size."""
    sent = torch.cat([each.detach().reshape(-1) for each in inputs])
    coming, going = ([each.numel() for each in side] for side in (outputs, inputs))
    got = sent.new_empty(sum(coming))
    work = dist.all_to_all_single(got, sent, coming, going, group, async_op=True)

    def hand_out() -> None:
        for output, part in zip(outputs, got.split(coming), strict=True):
            output.copy_(part.view(output.shape))

    return _Work(work, outputs, hand_out)
