"""What FSDP, DeepSpeed and Megatron know of their shards, and keep under private names."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from parity.core.indices import positions
from parity.subjects.script.probe.torch.held import LocalVariable

LOADS_OWN_VARIABLES = "_load_from_state_dict"
"""The method of a module that `load_state_dict` calls."""
_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, a module that is registered twice has both its names."""
    return {name: each for name, each in module._modules.items() if each is not None}


def wrapped(module: nn.Module) -> nn.Module | None:
    """What a wrapper such as DDP wraps. Its level is left out of names."""
    found = children(module)
    return next(iter(found.values())) if len(found) == 1 and set(found) <= set(_WRAPPED) else None


def only_passes_on(module: nn.Module) -> bool:
    """It is a wrapper; or Lightning has made its `forward` a way to `validation_step`."""
    forward = getattr(vars(module).get("forward"), "__qualname__", "")
    return wrapped(module) is not None or "ForwardRedirection" in forward


def is_real(tensor: torch.Tensor) -> bool:
    """Not a stand-in of a tracer's or of `vmap`'s."""
    fake = tensor.is_meta or type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")
    return not (fake or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def variables(modules: Sequence[nn.Module]) -> list[LocalVariable]:
    """The parameters, their master copies, and the buffers that a checkpoint would hold."""
    found = [held for module in modules for held in (*_of_fsdp1(module), *_of_fsdp2(module))]
    taken = {(id(module), name) for held in found for module, name in held.homes}
    plain: dict[int, LocalVariable] = {}
    for module in modules:
        saved = {
            k: v for k, v in module._buffers.items() if k not in module._non_persistent_buffers_set
        }
        for name, tensor in (dict(module._parameters) | saved).items():
            if tensor is None or (id(module), name) in taken or name == "_flat_param":
                continue
            if not nn.parameter.is_lazy(tensor) and is_real(tensor):
                held = plain.setdefault(id(tensor), LocalVariable(tensor))
                held.homes.append((module, name))
                held.role = "buffer" if name in saved else _role(tensor)
    for held in plain.values():
        _mark_megatrons(held)
        found += _with_masters(held)
    return found


def _role(tensor: torch.Tensor) -> Any:
    return "weight" if tensor.requires_grad else "frozen"


def _of_fsdp1(module: nn.Module) -> Iterator[LocalVariable]:
    if "torch.distributed.fsdp" not in sys.modules:  # it is slow to import
        return
    from parity.frameworks.torch.fsdp_private import own_flat_runs

    for _, run in own_flat_runs(module):
        held = LocalVariable(run.parameter, run.owners, _role(run.parameter), run.shape)
        held.start, held.span, held.gathered = run.start, run.span, run.sharded
        yield held


def _of_fsdp2(module: nn.Module) -> Iterator[LocalVariable]:
    """After a pass with no backward, the root's modules still hold the gathered parameters."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    # Older releases have one group in a state, and the oldest one module.
    groups = vars(state).get("_fsdp_param_groups") or filter(None, [state._fsdp_param_group])
    for group in groups if module is getattr(state, "_modules", [module])[0] else ():
        for each in group.fsdp_params:
            info, tensor = each._module_info, each.sharded_param
            shared = zip(info.shared_modules, info.shared_param_names, strict=True)
            homes = [(info.module, info.param_name), *shared]
            yield LocalVariable(tensor, homes, _role(tensor), gathered=True)


def _mark_megatrons(held: LocalVariable) -> None:
    tensor, state = held.tensor, sys.modules.get("megatron.core.parallel_state")
    split = getattr(tensor, "tensor_model_parallel", False) and getattr(tensor, "allreduce", True)
    if not (split and state and state.model_parallel_is_initialized()):
        return
    size = state.get_tensor_model_parallel_world_size()
    dim, blocks = tensor.partition_dim, tensor.partition_stride
    whole, index = list(tensor.shape), [positions(range(each)) for each in tensor.shape]
    whole[dim] *= size
    run, rank = tensor.shape[dim] // blocks, state.get_tensor_model_parallel_rank()
    index[dim] = positions(at for at in range(whole[dim]) if at // run % size == rank)
    held.whole, held.index = tuple(whole), tuple(index)


def _with_masters(held: LocalVariable) -> Iterator[LocalVariable]:
    tensor: Any = held.tensor

    def flat(
        source: torch.Tensor, whole: Any, start: int, offset: int, count: int
    ) -> LocalVariable:
        part = LocalVariable(source, held.homes, held.role, tuple(whole), start=start)
        part.span, part.gathered = slice(offset, offset + count), hasattr(tensor, "ds_tensor")
        return part

    if hasattr(tensor, "ds_tensor"):  # ZeRO-3, where the parameter itself is empty between uses
        size = tensor.ds_tensor.ds_numel
        start = size * torch.distributed.get_rank(tensor.ds_process_group)
        count = max(0, min(size, tensor.ds_numel - start))
        yield flat(tensor.ds_tensor, tensor.ds_shape, start, 0, count)
        if (zero := getattr(tensor, "_z3_optimizer", None)) and tensor.requires_grad:
            group, offset, _ = zero.grad_position[zero.get_param_id(tensor)]
            master = zero.fp32_partitioned_groups_flat[group]
            yield flat(master, tensor.ds_shape, start, offset, count)
        return
    yield held
    if mapping := getattr(tensor, "_hp_mapping", None):  # ZeRO-1 and 2
        ours, theirs = mapping.lp_fragment_address, mapping.hp_fragment_address
        master = mapping.hp_fragment._base
        yield flat(master, tensor.shape, ours.start, theirs.start, ours.numel)
    master = getattr(tensor, "main_param", None)
    if master is not None and master.shape == tensor.shape:
        yield LocalVariable(master, held.homes, held.role, held.whole, held.index)
