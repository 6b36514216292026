"""The next command to try after a case has failed: the same job with one thing taken away."""

from collections.abc import Iterator
from dataclasses import replace

from parity.core.jobs import Job
from parity.core.mesh import BATCH_AXES, Mesh
from parity.core.records import Divergence
from parity.core.wording import to_narrow_down


def next_command(job: Job, first: Divergence) -> list[str]:
    """Nothing where the job has no command, or its case fixes all that could change."""
    own = job.command()
    for what, simpler in _simpler(job, first):
        command = simpler.command()
        # `parity selftest` can't vary every axis, and its case file is not the user's to run.
        if command != own and command.split()[:2] == own.split()[:2]:
            return [to_narrow_down(what, command)]
    return []


def _simpler(job: Job, first: Divergence) -> Iterator[tuple[str, Job]]:
    if first.check in ("placement", "checkpoint"):
        return
    if job.dtype != "float32":
        yield "16 bits", replace(job, dtype="float32")
    if job.mode == "compiled" and job.engine != "jit":
        yield "the compiler", replace(job, mode="eager")
    if job.accumulate > 1 and not job.own_engine:  # a subject may have its own number
        yield "micro-batches", replace(job, accumulate=1)
    if first.check in ("update", "state") and job.optimizer not in ("sgd", "custom", "none"):
        yield f"the optimizer {job.optimizer}", replace(job, optimizer="sgd")
    if job.case.options.meshes:
        return
    # Something must stay split, or the job would fail `placement`.
    axes = [name for name, size in job.mesh.sizes.items() if size > 1]
    if len(axes) > 1 and (batch := next((each for each in axes if each in BATCH_AXES), None)):
        smaller = Mesh.named(job.mesh.sizes | {batch: 1})
        yield f"the mesh axis {batch!r}", replace(job, mesh=smaller)
    elif job.world_size > 2 and not job.mesh.names:
        yield "more than 2 ranks", replace(job, mesh=Mesh((2,)))
