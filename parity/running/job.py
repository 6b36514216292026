"""The one function that runs a job, for the command line, pytest and `check` alike."""

import importlib.util
from dataclasses import replace
from typing import Any

from parity import axes
from parity.engines import engine_named
from parity.errors import CaseError, Skip
from parity.jobs import Job
from parity.results import Result
from parity.running import training
from parity.running.loading import build_subject
from parity.subjects import Derivatives, KerasModel, Pair, Subject, TorchModule
from parity.workers import hygiene
from parity.workers.serve import announce


def run_job(job: Job, caller: hygiene.Context) -> Result | None:
    """None if the subject turns out to be one to which the job's axes don't apply."""
    hygiene.begin(caller)
    try:
        for package in job.case.options.needs:
            if not importlib.util.find_spec(package):
                raise Skip(f"{package} is not installed")
        subject = build_subject(job)
        if not (settled := _settled(job, subject)):
            return None
        announce(settled)
        return settled.result(**_run(settled, subject))
    finally:
        hygiene.end()


def _settled(job: Job, subject: Subject) -> Job | None:
    """The job with the axes that its subject decides: only now is the subject known."""
    if isinstance(subject, KerasModel):
        from parity.keras_models.experiment import optimizer_name

        if job.engine in axes.OWN_ENGINES:
            raise CaseError(f"a Keras model can't run through engine={job.engine!r}")
        engine = engine_named(job.engine)
        if not engine.applies(job.backend, job.reference_backend):
            return None
        if job.mode == "compiled" and job.backend in engine.cannot_compile:
            raise Skip(f"{engine.name} has no compiled mode on {job.backend}")
        optimizer = optimizer_name(subject) or job.optimizer
        return replace(job, optimizer=optimizer, world_size=job.world_size if engine.ranks else 1)
    if isinstance(subject, Derivatives):
        return replace(job, engine="derivatives", optimizer="none", world_size=1, steps=1)
    if isinstance(subject, Pair):
        return replace(job, engine="pair", optimizer="none", steps=1)
    if job.backend != "torch":
        return None
    from parity.torch_modules import experiment

    optimizer = experiment.optimizer_name(subject) or job.optimizer
    return replace(job, engine="torch-module", optimizer=optimizer)


def _run(job: Job, subject: Subject) -> dict[str, Any]:
    match subject:
        case KerasModel():
            from parity.keras_models.experiment import KerasExperiment

            experiment = KerasExperiment(job, subject)
            return experiment.explained(training.run(job, experiment))
        case TorchModule():
            from parity.torch_modules.experiment import prepare

            return training.run(job, prepare(job, subject))
        case Pair():
            from parity.functions import pair

            return pair.run(job, subject)
        case Derivatives():
            from parity.functions import derivatives

            return derivatives.run(job, subject)
