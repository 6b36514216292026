"""Runs one job through our engine in this worker, with a fault planted in it or none."""

import contextlib


def judged(build, plant=None, rerun_in_float64=False, world_size=2, **axes):
    """The result of one job, on the ranks of this process (simulated ones on torch)."""
    import warnings
    from dataclasses import replace
    from unittest import mock

    import cloudpickle
    import keras

    from parity.adapters import ENGINES, tensor_parallel
    from parity.core.jobs import Case, Job, Source
    from parity.core.mesh import Mesh
    from parity.loop.job import run_job
    from parity.processes import hygiene

    def candidate(recipe):
        with warnings.catch_warnings(action="ignore"):
            side = tensor_parallel.wrapped(recipe)
        if plant:
            plant(side, recipe)
        return contextlib.nullcontext(side)

    case = Case("", "case", "case", "case", Source("pickle", payload=cloudpickle.dumps(build)))
    job = Job(
        case,
        keras.backend.backend(),
        mesh=Mesh((world_size,)),
        **{"steps": 1, "checkpoint": False, **axes},
    )
    engine = replace(ENGINES[job.engine], candidate=candidate)
    no_rerun = mock.patch("parity.loop.steps.SecondLook")
    with (
        mock.patch.dict(ENGINES, {engine.name: engine}),
        contextlib.nullcontext() if rerun_in_float64 else no_rerun,
        mock.patch.object(hygiene, "end"),
    ):
        return run_job(job, hygiene.context())


def mlp():
    import keras

    layers = [keras.layers.Dense(16, "tanh", name="up"), keras.layers.Dense(8, name="down")]
    return keras.Sequential([keras.Input((8,)), *layers])


def around(layer, change):
    call = layer.call
    vars(layer)["call"] = lambda *args, **kwargs: change(call(*args, **kwargs))


def failing(result):
    return [check for check, status in result.checks.items() if status == "fail"]
