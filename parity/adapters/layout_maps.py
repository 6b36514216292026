"""Makes a `LayoutMap` for a job's ranks, from the user's layout or from our plan."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
from keras.distribution import DeviceMesh, LayoutMap

from parity.core.errors import CaseError, Skip
from parity.core.wording import listed
from parity.frameworks.keras import backends

_BATCH_AXES = ("batch", "data")


class WatchedMap(LayoutMap):
    """Remembers the paths that Keras looks up: those of variables, and of layers' outputs."""

    def __init__(self, device_mesh: DeviceMesh) -> None:
        super().__init__(device_mesh)
        self.asked: dict[str, None] = {}

    def __getitem__(self, key: str) -> Any:
        self.asked[key] = None
        return super().__getitem__(key)

    def problems(self) -> Iterator[str]:
        for pattern in self:
            if not any(path == pattern or re.fullmatch(pattern, path) for path in self.asked):
                yield f"the pattern {pattern!r} matches nothing; {self._hint(pattern)}"

    def _hint(self, pattern: str) -> str:
        if partly := [path for path in self.asked if re.search(pattern, path)]:
            return f"Keras matches the whole path, and it covers only part of {partly[0]!r}"
        return f"Keras' paths here are {listed(list(self.asked))}"


def from_plan(plan: Any) -> LayoutMap:
    try:
        return plan.to_layout_map(_mesh({"batch": 1, "model": plan.world_size}))
    except ValueError as error:
        raise CaseError(str(error)) from None


def from_layout(layout: Any, world_size: int) -> tuple[WatchedMap, list[str]]:
    """The map, and a note if it is not on the user's own mesh."""
    if not isinstance(layout, Mapping):
        raise CaseError(f"layout= takes a LayoutMap or a dict, not {type(layout).__name__}")
    patterns = {pattern: _axes(pattern, layout[pattern]) for pattern in layout}
    own = getattr(layout, "device_mesh", None)
    notes = []
    if own is None:
        sizes = _sizes_for([axis for axes in patterns.values() for axis in axes], world_size)
    else:
        sizes = dict(zip(own.axis_names, own.shape, strict=True))
        if len(sizes) == 1:
            sizes = {"_batch": 1, **sizes}  # else Keras would split the batch along it too
        # Where each rank is a process, each gets the whole batch.
        splits_batch = backends.current().RANKS_ARE_PROCESSES and next(iter(sizes.values())) > 1
        if math.prod(sizes.values()) != world_size or splits_batch:
            axis = "model" if "model" in list(sizes)[1:] else list(sizes)[-1]
            sizes = dict.fromkeys(sizes, 1) | {axis: world_size}
            notes.append(
                f"The layout's mesh is {tuple(own.shape)}; here all {world_size} ranks lie along "
                f"{axis!r}."
            )
    found = WatchedMap(_mesh(sizes))
    for pattern, axes in patterns.items():
        found[pattern] = axes
    return found, notes


def _axes(pattern: str, entry: Any) -> tuple[str | None, ...]:
    axes = getattr(entry, "axes", entry)
    if not isinstance(axes, list | tuple) or not all(a is None or isinstance(a, str) for a in axes):
        raise CaseError(f"the layout of {pattern!r} must be a list of axis names and None")
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise CaseError(f"the layout's {pattern!r} is not a regular expression: {error}") from None
    return tuple(axes)


def _sizes_for(used: Sequence[str | None], world_size: int) -> dict[str, int]:
    names = [name for name in dict.fromkeys(used) if name]
    batch = [name for name in names if name in _BATCH_AXES] or ["batch"]
    others = [name for name in names if name not in batch] or ["model"]
    if len(others) > 1:
        raise CaseError(
            f"the layout names the axes {', '.join(others)}: use one, or pass a LayoutMap with a "
            "mesh that gives their sizes"
        )
    return dict.fromkeys(batch, 1) | {others[0]: world_size}


def _mesh(sizes: Mapping[str, int]) -> DeviceMesh:
    count, devices = math.prod(sizes.values()), keras.distribution.list_devices()
    if len(devices) < count:
        raise Skip(f"{count} ranks need as many devices, and there are {len(devices)}")
    return DeviceMesh(tuple(sizes.values()), list(sizes), devices[:count])
