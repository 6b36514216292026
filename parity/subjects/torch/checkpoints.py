"""On a rank: saves and restores, through the hooks or else `torch.distributed.checkpoint`."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from parity.subjects.torch.hooks import Hooks, call, wanted

_SAVE = ["module", "optimizer", "folder", "mesh"]


def save(
    hooks: Hooks, module: nn.Module, optimizer: Optimizer, mesh: DeviceMesh, folder: Path
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if hooks.save is None:
        _save_distributed(module, optimizer, folder)
    else:
        saved = call(hooks.save, module=module, optimizer=optimizer, folder=folder, mesh=mesh)
        if _returns_checkpoint(hooks) and dist.get_rank() == 0:
            torch.save(saved, folder / "returned.pt")
    dist.barrier()


def restore(
    hooks: Hooks, module: nn.Module, optimizer: Optimizer, mesh: DeviceMesh, folder: Path
) -> None:
    if hooks.load is None:
        _load_distributed(module, optimizer, folder)
    elif _returns_checkpoint(hooks):
        state = torch.load(folder / "returned.pt", weights_only=False)  # this job wrote it
        call(hooks.load, module=module, optimizer=optimizer, state=state, mesh=mesh)
    else:
        call(hooks.load, module=module, optimizer=optimizer, folder=folder, mesh=mesh)


def _returns_checkpoint(hooks: Hooks) -> bool:
    """A `save` that asks for no folder returns what `load` is to be given."""
    return hooks.save is not None and all(name != "folder" for _, name in wanted(hooks.save, _SAVE))


def _save_distributed(module: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    from torch.distributed import checkpoint

    slots = {
        f"{name}:{slot}": value
        for name, parameter in module.named_parameters()
        for slot, value in getattr(optimizer, "state", {}).get(parameter, {}).items()
    }
    checkpoint.save({"module": module.state_dict(), "slots": slots}, checkpoint_id=folder)
    if dist.get_rank() == 0:
        (folder / "slots.json").write_text(json.dumps(list(slots)))


def _load_distributed(module: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    """torch's `set_state_dict` would take a step to make the slots, with the user's optimizer."""
    from torch.distributed import checkpoint

    stored = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    parameters = dict(module.named_parameters())
    slots: dict[str, Any] = {}
    for name in json.loads((folder / "slots.json").read_text()):
        entry, weight = stored[f"slots.{name}"], parameters[name.rpartition(":")[0]]
        if not isinstance(entry, checkpoint.TensorStorageMetadata):
            slots[name] = None
        elif entry.size == weight.shape:
            slots[name] = torch.zeros_like(weight, dtype=entry.properties.dtype)
        else:
            slots[name] = _empty_beside(weight, entry.size, entry.properties.dtype)
    state = {"module": module.state_dict(), "slots": slots}
    checkpoint.load(state, checkpoint_id=folder)
    module.load_state_dict(state["module"])
    for name, value in state["slots"].items():
        weight_name, _, slot = name.rpartition(":")
        optimizer.state[parameters[weight_name]][slot] = value


def _empty_beside(weight: torch.Tensor, size: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """A count is a plain tensor; a factored statistic is of its weight's kind."""
    return weight.detach().new_zeros(size, dtype=dtype) if size else torch.zeros((), dtype=dtype)
