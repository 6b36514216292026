"""Makes a `LayoutMap` on a job's mesh, from the user's layout or from our plan."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from keras.distribution import DeviceMesh, LayoutMap

from parity.adapters import layout_meshes
from parity.adapters.layout_meshes import LayoutMesh
from parity.core.errors import CaseError
from parity.core.jobs import Job
from parity.core.wording import listed
from tensor_parallel_keras import Plan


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


def from_plan(plan: Plan, mesh: LayoutMesh) -> LayoutMap:
    try:
        return plan.to_layout_map(mesh.devices(), mesh.model_axis)
    except ValueError as error:
        raise CaseError(str(error)) from None


def from_layout(layout: object, job: Job) -> tuple[WatchedMap, LayoutMesh]:
    if callable(layout):
        layout = layout(layout_meshes.of_job(job).devices())
    if not isinstance(layout, Mapping):
        raise CaseError(
            "layout= takes a LayoutMap, a dict, or a function from a DeviceMesh to either, and "
            f"gave {type(layout).__name__}"
        )
    patterns = {pattern: _axes(pattern, layout[pattern]) for pattern in layout}
    used = list(dict.fromkeys(axis for axes in patterns.values() for axis in axes if axis))
    mesh = layout_meshes.for_layout(job, used, getattr(layout, "device_mesh", None))
    found = WatchedMap(mesh.devices())
    for pattern, axes in patterns.items():
        found[pattern] = axes
    return found, mesh


def _axes(pattern: str, entry: Any) -> tuple[str | None, ...]:
    axes = getattr(entry, "axes", entry)
    if not isinstance(axes, list | tuple) or not all(a is None or isinstance(a, str) for a in axes):
        raise CaseError(f"the layout of {pattern!r} must be a list of axis names and None")
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise CaseError(f"the layout's {pattern!r} is not a regular expression: {error}") from None
    return tuple(axes)
