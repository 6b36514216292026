"""Finds the devices for a mesh."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_RESERVED = 8


def reserve_devices() -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_visible_devices("GPU") or tf.config.get_logical_device_configuration(cpu):
        return
    with contextlib.suppress(RuntimeError):  # TensorFlow has started; `choose_devices` says so
        parts = [tf.config.LogicalDeviceConfiguration()] * _RESERVED
        tf.config.set_logical_device_configuration(cpu, parts)


def choose_devices(world_size: int, device_ids: Sequence[Any] | None) -> tuple[str, ...]:
    """Names such as `GPU:0`. An id is an index, a name or a `tf.config.LogicalDevice`."""
    kind = "GPU" if tf.config.list_logical_devices("GPU") else "CPU"
    ids = range(world_size) if device_ids is None else device_ids
    devices = tuple(_name(each, kind) for each in ids)
    if len(devices) != world_size or len(set(devices)) != world_size:
        raise ValueError(f"device_ids must name {world_size} different devices, not {device_ids}.")
    if len({device.split(":")[0] for device in devices}) > 1:
        raise ValueError(f"device_ids must name devices of one kind, not {device_ids}.")

    present = [_name(device, kind) for device in tf.config.list_logical_devices()]
    if missing := [device for device in devices if device not in present]:
        problem = f"TensorFlow has no device {missing[0]}, only {', '.join(present)}."
        if not missing[0].startswith("CPU"):
            raise ValueError(f"{problem} Lower world_size, or choose others with device_ids.")
        count = max(world_size, *(int(device.split(":")[1]) + 1 for device in devices))
        raise ValueError(
            f"{problem} Its number of CPU devices is fixed by its first operation. Import"
            f" tensor_parallel_keras before that to get {_RESERVED}, or put this before both:\n"
            '    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")'
            f"[0], [tf.config.LogicalDeviceConfiguration()] * {count})"
        )
    return devices


def _name(device: Any, kind: str) -> str:
    text = str(getattr(device, "name", device))
    if text.isdigit():
        return f"{kind}:{text}"
    kind, _, index = text.rpartition(":")
    if not kind or not index.isdigit():
        raise ValueError(f"{device!r} in device_ids is not an index or a name such as 'GPU:0'.")
    return f"{kind.rpartition(':')[2].lstrip('/').upper()}:{index}"
