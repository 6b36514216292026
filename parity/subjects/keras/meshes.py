"""What the axes of a job's mesh mean to a Keras model."""

from parity.core.errors import CaseError, Skip
from parity.core.jobs import Job
from parity.core.mesh import BATCH_AXES, Mesh


def batch_axis(mesh: Mesh) -> str | None:
    return next((name for name in mesh.names if name in BATCH_AXES), None)


def batch_shares(mesh: Mesh) -> int:
    """Into how many parts a named mesh cuts the batch."""
    axis = batch_axis(mesh)
    return mesh.sizes[axis] if axis else 1


def model_shares(mesh: Mesh) -> int:
    """How many ranks work on each part of the batch."""
    return mesh.size // batch_shares(mesh)


def model_share(mesh: Mesh, rank: int) -> int:
    """The rank's number among those that work on its part of the batch."""
    return mesh.position(rank, [name for name in mesh.sizes if name not in BATCH_AXES])


def to_resume_on(mesh: Mesh) -> Mesh:
    """One that cuts the weights differently, and takes any batch that this one does."""
    axes = [index for index, name in enumerate(mesh.sizes) if name not in BATCH_AXES]
    smallest = Mesh((1,) * len(mesh.shape), mesh.names)
    return smallest.resized(axes[-1], 4 if model_shares(mesh) == 2 else 2) if axes else smallest


def refusal(job: Job, message: str) -> Exception:
    """An error if the case declares the job's mesh, and a skip if a flag brought it."""
    return (CaseError if job.mesh in job.case.options.meshes else Skip)(message)
