"""`parity run --mesh data=2,model=2` on the wrapper."""

from pathlib import Path

import pytest

from parity.core.mesh import Mesh
from parity.session.executor import Executor
from parity.session.selection.expand import jobs_for
from parity.session.selection.settings import Settings
from parity.session.selection.targets import cases_of

FAULTS = Path(__file__).with_name("data_axis_faults.py")


@pytest.fixture(scope="module")
def run():
    executor = Executor(timeout=900)

    def run(backend, engine, model=2):
        cases = cases_of([f"{FAULTS}:mlp"], executor, backend)
        mesh = Mesh((2, model), ("data", "model"))
        [job] = jobs_for(
            cases, Settings(backend=(backend,), engine=(engine,), mesh=(mesh,), steps=1)
        )
        return executor.run(job)

    yield run
    executor.close()


@pytest.mark.needs("jax")
def test_a_job_passes_only_if_the_batch_is_split(run):
    result = run("jax", "tensor-parallel")
    assert result.status == "pass", result
    assert result.plan[0].local_shapes == [(8, 8)] * 4
    result = run("jax", "tensor-parallel", model=1)
    assert result.status == "pass", result
    result = run("jax", f"{FAULTS}:UNSPLIT")
    assert result.status == "fail", result
    assert "no layer ran on a part of the batch" in result.message


@pytest.mark.needs("torch")
def test_replicas_that_do_not_sum_their_gradients_fail(run):
    result = run("torch", f"{FAULTS}:UNSUMMED")
    assert result.status == "fail", result
    assert result.first_divergence.check == "gradient"
    assert result.checks["placement"] == result.checks["forward"] == result.checks["loss"] == "pass"
