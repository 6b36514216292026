"""The meshes on which a checkpoint might be reloaded."""

from parity.core.errors import CaseError, UsageError
from parity.core.mesh import Mesh
from parity.subjects.torch import TorchModule


def asked_for(subject: TorchModule, mesh: Mesh) -> Mesh | None:
    try:
        if subject.resume_mesh is not None:
            other = Mesh.named(subject.resume_mesh)
            if other.names != mesh.names:
                raise CaseError(f"resume_mesh= is {other}, and needs the axes of the mesh {mesh}")
            return other
        if subject.resume_world_size is None:
            return None
        size = Mesh.of_size(subject.resume_world_size).size
    except UsageError as error:
        field = "resume_world_size" if subject.resume_mesh is None else "resume_mesh"
        raise CaseError(f"{field}: {error}") from None
    if len(mesh.shape) > 1:
        raise CaseError(
            f"the mesh {mesh} has several axes: say resume_mesh=, not resume_world_size="
        )
    return mesh.resized(0, size)


def to_try(mesh: Mesh, own_loading: bool) -> list[Mesh]:
    """Each has one axis resized. A single rank comes last: it would hide a `load` hook that gives
    every rank the same shard."""
    axes = list(enumerate(mesh.shape))
    divisors = [(axis, [n for n in range(size - 1, 1, -1) if size % n == 0]) for axis, size in axes]
    meshes = [mesh.resized(axis, smaller[0]) for axis, smaller in divisors if smaller]
    if own_loading and mesh.size <= 3:
        meshes += [mesh.resized(axis, 2 * size) for axis, size in axes]
    # The last axis is usually the one that cuts the weights.
    return meshes + [mesh.resized(axis, 1) for axis, size in reversed(axes) if size > 1]
