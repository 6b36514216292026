"""The mesh on which `ModelParallel` runs: the job's ranks, with the layout's names for axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from keras.distribution import DeviceMesh

from parity.adapters.distributed import device_mesh
from parity.core.errors import CaseError
from parity.core.jobs import Job
from parity.core.mesh import BATCH_AXES
from parity.subjects.keras.meshes import batch_axis, refusal


@dataclass(frozen=True)
class LayoutMesh:
    sizes: Mapping[str, int]
    batch_axis: str
    notes: tuple[str, ...] = ()

    @property
    def other_axes(self) -> list[str]:
        return [name for name in self.sizes if name != self.batch_axis]

    @property
    def model_axis(self) -> str:
        """The one along which our plan splits."""
        return "model" if "model" in self.other_axes else self.other_axes[-1]

    def devices(self) -> DeviceMesh:
        return device_mesh(self.sizes)

    def noting(self, note: str) -> "LayoutMesh":
        return replace(self, notes=(*self.notes, note))

    def __str__(self) -> str:
        return _shown(self.sizes)


def of_job(job: Job) -> LayoutMesh:
    """It has an axis for the batch, under Keras' name, and at least one other."""
    sizes = job.mesh.sizes if job.mesh.names else {"model": job.world_size}
    sizes = {"batch" if name in BATCH_AXES else name: size for name, size in sizes.items()}
    if "batch" not in sizes:
        sizes = {"batch": 1, **sizes}
    return LayoutMesh(sizes if len(sizes) > 1 else sizes | {"model": 1}, "batch")


def for_layout(job: Job, used: Sequence[str], own: DeviceMesh | None) -> LayoutMesh:
    """`used` are the axes that the layout names, and `own` is a `LayoutMap`'s mesh."""
    theirs = None if own is None else _of_layout_map(own)
    if job.mesh.names:
        mesh = _renamed(job, used, theirs)
    elif theirs is None:
        mesh = _along_one_axis(job, used)
    elif math.prod(theirs.sizes.values()) != job.world_size:
        sizes = dict.fromkeys(theirs.sizes, 1) | {theirs.model_axis: job.world_size}
        mesh = LayoutMesh(sizes, theirs.batch_axis)
    else:
        mesh = theirs
        if _long_axes(mesh) != {mesh.model_axis: job.world_size}:
            mesh = mesh.noting(f"The ranks lie on the layout's own mesh, {mesh}.")
    if theirs and _long_axes(theirs) != _long_axes(mesh):
        mesh = mesh.noting(f"The layout's own mesh is {theirs}; here it runs on {mesh}.")
    if idle := [name for name in used if mesh.sizes[name] == 1 and job.world_size > 1]:
        example = _shown(dict.fromkeys([mesh.batch_axis, *mesh.other_axes], 2))
        mesh = mesh.noting(
            f"The layout names {' and '.join(map(repr, idle))}, of size 1 on this mesh ({mesh}), "
            f"so splitting along it is not tested: pass a mesh such as --mesh {example}."
        )
    return mesh


def _of_layout_map(own: DeviceMesh) -> LayoutMesh:
    """Keras splits the batch along the first axis, unless it is told of another."""
    sizes = dict(zip(own.axis_names, own.shape, strict=True))
    if len(sizes) == 1:  # else Keras would split the batch along it too
        return LayoutMesh({"_batch": 1, **sizes}, "_batch")
    return LayoutMesh(sizes, next((n for n in sizes if n in BATCH_AXES), own.axis_names[0]))


def _along_one_axis(job: Job, used: Sequence[str]) -> LayoutMesh:
    batch = [name for name in used if name in BATCH_AXES] or ["batch"]
    others = [name for name in used if name not in batch] or ["model"]
    if len(others) > 1:
        raise CaseError(
            f"the layout names the axes {', '.join(others)}: give their sizes, as in "
            f"--mesh {_shown(dict.fromkeys(others, 2))}"
        )
    return LayoutMesh(dict.fromkeys(batch, 1) | {others[0]: job.world_size}, batch[0])


def _renamed(job: Job, used: Sequence[str], theirs: LayoutMesh | None) -> LayoutMesh:
    """The batch axis goes by the layout's name for it, and so does a lone other axis."""
    ours = of_job(job)
    batch = theirs.batch_axis if theirs else next((n for n in used if n in BATCH_AXES), "batch")
    if batch in ours.other_axes:  # the job has the layout's first axis, under the same name
        as_named = not batch_axis(job.mesh) and len(job.mesh.names) > 1
        return _with_all(job, used, LayoutMesh(job.mesh.sizes, batch) if as_named else ours)
    names = {"batch": batch}
    others = theirs.other_axes if theirs else [name for name in used if name != batch]
    if len(others) == len(ours.other_axes) == 1:
        names[ours.model_axis] = others[0]
    sizes = {names.get(name, name): size for name, size in ours.sizes.items()}
    return _with_all(job, used, LayoutMesh(sizes, batch))


def _with_all(job: Job, used: Sequence[str], mesh: LayoutMesh) -> LayoutMesh:
    if missing := [name for name in used if name not in mesh.sizes]:
        raise refusal(job, f"the layout names the axis {missing[0]!r}, and the mesh is {job.mesh}")
    return mesh


def _long_axes(mesh: LayoutMesh) -> dict[str, int]:
    return {name: size for name, size in mesh.sizes.items() if size > 1}


def _shown(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items() if name != "_batch")
