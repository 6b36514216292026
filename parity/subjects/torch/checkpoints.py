"""On a rank: saves and restores, through the hooks or else `torch.distributed.checkpoint`."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from parity.core.errors import Skip
from parity.core.keys import Key
from parity.frameworks.torch.groups import from_every_rank
from parity.subjects.torch import optimizers
from parity.subjects.torch.hooks import Hooks, asks_for, call, wanted
from parity.subjects.torch.sharded import Sharded
from parity.subjects.torch.stepping import set_groups

_SAVE = ["module", "optimizer", "folder", "mesh", "scheduler"]


def save(sharded: Sharded, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    hooks, kept = sharded.hooks, {"steps": sharded.stepper.taken}
    if hooks.save is None:
        kept |= _save_distributed(sharded, folder)
    else:
        saved = call(hooks.save, **_offers(sharded, folder=folder))
        kept |= {"returned": saved} if _returns_checkpoint(hooks) else {}
    if dist.get_rank() == 0:
        torch.save(kept, folder / "parity.pt")
    dist.barrier()


def restore(sharded: Sharded, folder: Path) -> None:
    hooks, stepper = sharded.hooks, sharded.stepper
    kept = torch.load(folder / "parity.pt", weights_only=False)  # this job wrote it
    if not asks_for(hooks.load, "scheduler"):
        stepper.skip_to(kept["steps"])
    if hooks.load is None:
        _load_distributed(sharded, folder, kept)
    elif _returns_checkpoint(hooks):
        call(hooks.load, **_offers(sharded, state=kept["returned"]))
    else:
        call(hooks.load, **_offers(sharded, folder=folder))


def _offers(sharded: Sharded, **third: object) -> dict[str, Any]:
    first = {"module": sharded.module, "optimizer": sharded.stepper.optimizer}
    return {**first, **third, "mesh": sharded.mesh, "scheduler": sharded.stepper.scheduler}


def _returns_checkpoint(hooks: Hooks) -> bool:
    """A `save` that asks for no folder returns what `load` is to be given."""
    return hooks.save is not None and all(name != "folder" for _, name in wanted(hooks.save, _SAVE))


def _save_distributed(sharded: Sharded, folder: Path) -> dict[str, Any]:
    """Under the reference's names, which don't collide between ranks. Returns what else to keep."""
    from torch.distributed import checkpoint

    matched, optimizer = sharded.matched, sharded.stepper.optimizer
    slots = optimizers.slots_of(optimizer, matched.parameters())
    flat = {k: v for k, v in slots.items() if k.weight in matched.flat and torch.as_tensor(v).ndim}
    runs = {k: (matched.flat[k.weight].start, matched.own(k, v).clone()) for k, v in flat.items()}
    state = {
        "module": {matched.name_of(path): v for path, v in sharded.module.state_dict().items()},
        "slots": {key.name: each for key, each in slots.items() if key not in flat},
    }
    checkpoint.save(state, checkpoint_id=folder)
    everyone = from_every_rank(([key for key in slots if key not in flat], runs))
    return {
        "slots": list(dict.fromkeys(key for keys, _ in everyone for key in keys)),
        "runs": [pair for _, own in everyone for pair in own.items()],
    }


def _load_distributed(sharded: Sharded, folder: Path, kept: dict[str, Any]) -> None:
    """torch's `set_state_dict` would take a step to make the slots, with the user's optimizer."""
    from torch.distributed import checkpoint

    if sharded.remarks.hides_slots:
        raise Skip("an optimizer with tensors of its own needs save and load hooks")
    stored = checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    matched, optimizer = sharded.matched, sharded.stepper.optimizer
    parameters, slots = matched.parameters(), {}
    keys = [key for key in kept["slots"] if key.owner in sharded.kept]
    for key in keys:
        entry, weight = stored[f"slots.{key.name}"], parameters[key.owner]
        is_tensor = isinstance(entry, checkpoint.TensorStorageMetadata)
        slots[key.name] = _empty_beside(weight, entry) if is_tensor else None
    own = sharded.module.state_dict()
    state = {"module": {matched.name_of(path): each for path, each in own.items()}, "slots": slots}
    checkpoint.load(state, checkpoint_id=folder)
    sharded.module.load_state_dict({path: state["module"][matched.name_of(path)] for path in own})
    for key in keys:
        optimizers.local(optimizer).state[parameters[key.owner]][key.part] = state["slots"][
            key.name
        ]
    for key, (start, values) in kept["runs"]:
        if key.owner in sharded.kept:
            _load_run(sharded, key, start, values)
    if sharded.survey.schedule and sharded.stepper.scheduler is None:
        # The step's own code keeps a schedule, in state that only a load hook could put back.
        settings = sharded.survey.schedule[kept["steps"]]
        if len(settings) != len(optimizer.param_groups):
            raise Skip("a schedule that is not given as scheduler= needs save and load hooks")
        optimizer.register_step_pre_hook(lambda *_: set_groups(optimizer, settings))


def _load_run(sharded: Sharded, key: Key, start: int, values: torch.Tensor) -> None:
    """Of a flat slot: as much as overlaps this rank's run."""
    run = sharded.matched.flat[key.weight]
    slots = optimizers.local(sharded.stepper.optimizer).state[run.parameter]
    if key.part not in slots:
        slots[key.part] = torch.zeros_like(run.parameter, dtype=values.dtype)
    low, high = max(start, run.start), min(start + len(values), run.start + run.count)
    if low < high:
        run.of(slots[key.part])[low - run.start : high - run.start] = values[
            low - start : high - start
        ]


def _empty_beside(weight: torch.Tensor, entry: Any) -> torch.Tensor:
    """A count is a plain tensor; a factored statistic is of its weight's kind."""
    size, dtype = entry.size, entry.properties.dtype
    if size == weight.shape:
        return torch.zeros_like(weight, dtype=dtype)
    return weight.detach().new_zeros(size, dtype=dtype) if size else torch.zeros((), dtype=dtype)
