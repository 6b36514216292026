"""The ranks, real or simulated, and the two collectives between them."""

import contextlib
import os
import random
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from tensor_parallel_keras.grid import Grid
from tensor_parallel_keras.runtimes.torch import private

Tensors = Sequence[torch.Tensor]


class Mesh(ABC):
    """`size` ranks, of which this process holds `ranks`. A list of shards has one for each."""

    size: int
    ranks: tuple[int, ...]
    device: torch.device
    device_mesh: DeviceMesh

    @abstractmethod
    def all_gather(self, shards: Tensors, axis: int, sizes: Sequence[int]) -> torch.Tensor: ...

    @abstractmethod
    def all_reduce(self, terms: Tensors) -> torch.Tensor: ...

    @abstractmethod
    def local(self, shards: Tensors) -> torch.Tensor:
        """What a DTensor with these shards holds in this process."""

    @abstractmethod
    def from_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's value of a whole tensor, on this mesh's device."""

    @abstractmethod
    def share_random_state(self) -> None:
        """Give all ranks the first one's global generators, so they draw and shuffle alike."""

    @abstractmethod
    def barrier(self) -> None: ...


class ProcessMesh(Mesh):
    """One rank in each process of a group. The first rank is that of the whole job."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup) -> None:
        self.size = group.size()
        self.ranks = (group.rank(),)
        self.device = device
        self.device_mesh = DeviceMesh.from_group(group, device.type)
        keep_gloo_from_preempting()

    def all_gather(self, shards: Tensors, axis: int, sizes: Sequence[int]) -> torch.Tensor:
        (shard,) = shards
        widest = max(sizes)
        if min(sizes) == widest:
            return self._replicate(shard, Shard(axis))
        # DTensor knows only the uneven sizes that `torch.chunk` makes, and a reshape makes others.
        shape = list(shard.shape)
        shape[axis] = widest - shape[axis]
        padded = self._replicate(torch.cat([shard, shard.new_zeros(shape)], axis), Shard(axis))
        return torch.cat([padded.narrow(axis, i * widest, n) for i, n in enumerate(sizes)], axis)

    def all_reduce(self, terms: Tensors) -> torch.Tensor:
        return self._replicate(terms[0], Partial())

    def _replicate(self, local: torch.Tensor, placement: Shard | Partial) -> torch.Tensor:
        spread = DTensor.from_local(local.detach().contiguous(), self.device_mesh, [placement])
        return spread.full_tensor().contiguous().detach()

    def local(self, shards: Tensors) -> torch.Tensor:
        return shards[0]

    def from_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().to(self.device).contiguous()
        dist.broadcast(tensor, src=0)
        return tensor

    def share_random_state(self) -> None:
        accelerator = None if self.device.type == "cpu" else torch.get_device_module(self.device)
        seeds = private.global_seed_generator()
        box: list[Any] = [
            random.getstate(),
            np.random.get_state(),
            torch.get_rng_state().numpy(),
            accelerator and accelerator.get_rng_state().numpy(),
            seeds and seeds.state.numpy(),
        ]
        dist.broadcast_object_list(box, src=0)
        random.setstate(box[0])
        np.random.set_state(box[1])
        torch.set_rng_state(torch.tensor(box[2]))
        if accelerator:
            accelerator.set_rng_state(torch.tensor(box[3]))
        if seeds and box[4] is not None:
            seeds.state.assign(box[4])

    def barrier(self) -> None:
        dist.barrier()


class SimulatedMesh(Mesh):
    """All ranks in this process, where a collective is plain arithmetic on their shards.

    LocalTensor's own collectives need a default process group. With one, even a fake one, Keras
    would train every ordinary model in the process as a data-parallel replica.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.ranks = tuple(range(size))
        self.device = device
        self.device_mesh = private.mesh_without_group(device.type, size)

    def all_gather(self, shards: Tensors, axis: int, sizes: Sequence[int]) -> torch.Tensor:
        return torch.cat(list(shards), axis).contiguous()

    def all_reduce(self, terms: Tensors) -> torch.Tensor:
        return torch.stack(list(terms)).sum(0, dtype=terms[0].dtype)

    def local(self, shards: Tensors) -> torch.Tensor:
        return private.simulated_local(shards)

    def from_first_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(self.device)

    def share_random_state(self) -> None:
        pass

    def barrier(self) -> None:
        pass


def open_mesh(grid: Grid, device_ids: Sequence[Any] | None) -> Mesh:
    """Real ranks if there is a process group or `torchrun` has described one, else simulated."""
    world_size = grid.size
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    launcher = f"`torchrun --nproc-per-node {world_size} your_script.py`"
    if not launched and not dist.is_initialized():
        if grid.data > 1:
            raise ValueError(f"On torch a data axis needs a process for each rank: use {launcher}.")
        device = _device(device_ids[0] if device_ids else None)
        if world_size > 1:
            warnings.warn(
                f"The {world_size} ranks are simulated in this process, all on {device}: the shards"
                f" are real, but there is no gain in speed or memory. For that, use {launcher}.",
                stacklevel=4,
            )
        return SimulatedMesh(world_size, device)

    processes = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    if processes != world_size:
        raise ValueError(
            f"world_size is {world_size}, but the job has {processes} processes, and torch runs one"
            f" rank in each. Ask for {processes} ranks, or start it with {launcher}."
        )
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])
    device = _device(device_ids[rank] if device_ids else os.environ.get("LOCAL_RANK"))
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
    return ProcessMesh(device, own_group(grid.ranks))


def own_group(rows: np.ndarray) -> dist.ProcessGroup:
    """Make a group of each row of ranks, and return this process's."""
    if len(rows) == 1:
        return dist.group.WORLD
    group, _ = dist.new_subgroups_by_enumeration(rows.tolist())
    keep_gloo_from_preempting()
    return group


def keep_gloo_from_preempting() -> None:
    """Its socket thread spins on a lock. Where it shares a core with the thread that holds that
    lock, each collective waits for a whole time slice."""
    for thread in Path("/proc/self/task").glob("*"):  # Linux only
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _device(name: Any) -> torch.device:
    """The device for "gpu:1", "cpu:0", a bare index, or None for the one that Keras uses."""
    default = torch.device(private.get_device())
    if name is None:
        device = default
    elif str(name).isdigit():
        device = torch.device(default.type, int(name))
    else:
        try:
            device = torch.device(str(name).lower().replace("gpu", "cuda"))
        except RuntimeError:
            raise ValueError(f"{name!r} is not a device; write 'cpu:0' or 'gpu:0'.") from None
    if device.type != default.type:
        raise ValueError(
            f"device_ids names {name!r}, but Keras computes on {default.type} here. Leave"
            " device_ids out, or choose Keras' device with the variable KERAS_TORCH_DEVICE."
        )
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise ValueError(f"A rank needs {device}, but this machine has {count} such devices.")
    return torch.empty(0, device=device).device  # with its index filled in
