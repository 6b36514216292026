"""The devices of the mesh, and its axes."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

AXIS, DATA = "model", "data"


def spec(axis: int | None, rows: bool = False) -> PartitionSpec:
    """Split on `axis`, counted from the front, or else replicated. `rows` splits the batch too."""
    names = [] if axis is None else [*[None] * axis, AXIS]
    return PartitionSpec(DATA, *names[1:]) if rows and axis != 0 else PartitionSpec(*names)


def has_rows(tensor: Any, mesh: Mesh) -> bool:
    """Whether there is a data axis, and the tensor's first axis divides along it."""
    replicas = mesh.shape.get(DATA, 1)
    return replicas > 1 and tensor.ndim > 0 and tensor.shape[0] % replicas == 0


def reserve_devices() -> None:
    flagged = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not flagged and jax.config.jax_num_cpu_devices < 0:
        # Only the CPU platform reads it, so it costs a machine with accelerators nothing.
        with contextlib.suppress(RuntimeError):  # jax has started: `choose_devices` will say so
            jax.config.update("jax_num_cpu_devices", 8)


def choose_devices(world_size: int, device_ids: Sequence[Any] | None) -> list[Any]:
    """The named devices, or else an equal share of each process's."""
    if device_ids is not None:
        devices = [_find(device) for device in device_ids]
        if len(devices) != world_size or len(set(devices)) != world_size:
            raise ValueError(
                f"world_size={world_size} needs as many different devices, "
                f"but device_ids is {list(device_ids)}."
            )
        return devices
    processes = jax.process_count()
    share, rest = divmod(world_size, processes)
    if rest:
        raise ValueError(
            f"world_size={world_size} must be a multiple of the {processes} running processes."
        )
    if share > jax.local_device_count():
        raise RuntimeError(_too_few(world_size, share))
    by_process = [[d for d in jax.devices() if d.process_index == p] for p in range(processes)]
    return [device for devices in by_process for device in devices[:share]]


def _find(name: Any) -> Any:
    """A device from itself, its index, or a name such as "gpu:1"."""
    if isinstance(name, jax.Device):
        return name
    platform, _, index = str(name).lower().lstrip("/").rpartition(":")
    with contextlib.suppress(RuntimeError, IndexError):
        if index.isdigit():
            return jax.devices(platform or None)[int(index)]
    known = ", ".join(f"{device.platform}:{i}" for i, device in enumerate(jax.devices()))
    raise ValueError(f"There is no device {name!r}. jax has {known}.")


def _too_few(world_size: int, share: int) -> str:
    platform = jax.default_backend()
    problem = f"world_size={world_size}, but jax has {jax.device_count()} {platform} device(s)."
    if platform != "cpu":
        return f"{problem} Lower world_size, or add hosts with jax.distributed.initialize()."
    return (
        f"{problem} The count is fixed by jax's first operation, so put this line before it: "
        f'jax.config.update("jax_num_cpu_devices", {share})'
    )
