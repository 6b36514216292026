"""A large model's arrays go to disk, and its sides give up their memory in turn.

Small models are made to count as large here, and must get the very same figures.
"""

import contextlib
from unittest import mock

import pytest
from judging import judged, mlp

from parity.core import spill


@contextlib.contextmanager
def everything_large():
    with mock.patch.multiple(spill, IN_MEMORY=0, _SMALLEST=32):
        yield


def figures(result):
    assert result.status == "pass", str(result)
    return {(row.check, row.name, row.step): (row.gap, row.floor) for row in result.tensors}


@pytest.mark.on_backends
def test_a_keras_model_gets_the_same_figures():
    axes = {"optimizer": "adam", "steps": 3}
    expected = judged(mlp, **axes)
    with everything_large():
        found = judged(mlp, **axes)
    assert (figures(found), found.drift) == (figures(expected), expected.drift)


@pytest.mark.on_backends("torch")
def test_a_model_that_cannot_fit_is_refused_before_it_is_run():
    import keras
    import torch

    import parity
    from parity.core.errors import UsageError

    def module():
        return parity.TorchModule(torch.nn.Linear(8, 32), lambda copy, _: copy, (torch.ones(4, 8),))

    with (
        mock.patch("psutil.virtual_memory", return_value=mock.Mock(total=4096)),
        mock.patch.object(keras.Sequential, "compile", side_effect=AssertionError),
        mock.patch.object(torch.nn.Linear, "forward", side_effect=AssertionError),
    ):
        for build in (mlp, module):
            with pytest.raises(UsageError, match="check a model with fewer layers"):
                judged(build)


@pytest.mark.on_backends
def test_training_changes_no_array_that_a_variable_was_given_or_read_into():
    import keras
    import numpy as np

    from parity.frameworks.keras import backends

    backend, variable = backends.current(), keras.Variable(np.zeros((64, 64), "float32"))
    with everything_large():
        (given,) = spill.stored([("given", np.ones((64, 64), "float32"))]).values()
    backend.free(variable)
    backend.refill(variable, given)
    optimizer, read = keras.optimizers.SGD(1.0), []
    for _ in range(3):
        optimizer.apply([keras.ops.ones((64, 64))], [variable])
        read.append(backend.to_numpy(variable.value))
    assert [set(each.flat) for each in (given, *read)] == [{1}, {0}, {-1}, {-2}]


@pytest.mark.on_backends("jax")
def test_only_the_candidate_holds_its_weights_while_it_steps():
    import gc

    import jax

    gc.collect()
    earlier, held = jax.live_arrays(), []

    def plant(side, recipe):
        train = side.model.train_on_batch

        def count_and_train(*args, **kwargs):
            new = [each for each in jax.live_arrays() if all(each is not old for old in earlier)]
            whole = [each for each in new if each.shape == (8, 16) and len(each.devices()) == 1]
            held.append(len({each.unsafe_buffer_pointer() for each in whole}))
            return train(*args, **kwargs)

        vars(side.model)["train_on_batch"] = count_and_train

    with everything_large():
        assert judged(mlp, plant, optimizer="adam", steps=2).status == "pass"
    assert held == [0, 0]


@pytest.mark.on_backends("torch")
def test_a_torch_module_gets_the_same_figures_and_keeps_its_views():
    import cloudpickle
    import torch
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    import parity
    from parity.core.jobs import Case, Job, Source
    from parity.loop.job import run_job
    from parity.processes import hygiene

    class WithView(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)
            self.mix = torch.nn.Parameter(torch.randn(8, 8))
            self.register_buffer("view", self.mix.detach().T, persistent=False)

        def forward(self, x):
            return self.down(self.up(x).tanh()) @ self.mix + x @ self.view

    def parallelize(copy, mesh):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        return torch.distributed.tensor.parallel.parallelize_module(copy, mesh, plan)

    def build():
        return parity.TorchModule(WithView(), parallelize, {"x": torch.randn(4, 8)})

    case = Case("", "case", "case", "case", Source("pickle", payload=cloudpickle.dumps(build)))
    job = Job(case, "torch", optimizer="adam")
    with mock.patch.object(hygiene, "end"):
        expected = run_job(job, hygiene.context())
        with everything_large():
            found = run_job(job, hygiene.context())
    assert figures(found) == figures(expected)


@pytest.mark.on_backends("torch")
def test_gradients_that_leave_memory_during_the_pass_are_whole():
    import numpy as np
    import torch
    from torch.utils.checkpoint import checkpoint

    import parity
    from parity.core.jobs import Case, Job, Source

    class Twice(torch.nn.Linear):
        def forward(self, x):
            for _ in range(2):  # each has a backward pass of its own
                x = checkpoint(super().forward, x, use_reentrant=True).tanh()
            return x

    def gradients():
        torch.manual_seed(0)
        subject = parity.TorchModule(Twice(8, 8), lambda copy, _: copy, (torch.randn(4, 8),))
        job = Job(Case("", "twice", "twice", "twice", Source("pickle")), "torch")
        experiment = subject.experiment(job)
        trace = experiment.reference.observe(experiment.inputs.batch).trace
        return {key: value for key, value in trace.items() if key.role == "weight"}

    expected = gradients()
    with everything_large():
        found = gradients()
    assert list(found) == list(expected) and len(found) == 2
    for key, value in expected.items():
        np.testing.assert_array_equal(found[key], value)


@pytest.mark.on_backends("torch")
def test_a_large_result_is_rounded_as_a_small_one_is():
    import torch

    from parity.frameworks.torch import rounding

    values = torch.randn(300, 500)
    for given in (values, values.T, values[:, ::2]):
        with rounding.scope(3):
            found = given * 2
        assert torch.equal(found, rounding.rounded(given * 2, 3))
        assert 0.3 < (found != given * 2).float().mean() < 0.7


@pytest.mark.on_backends("torch")
def test_a_keras_variable_that_was_made_from_an_array_can_be_freed():
    import keras
    import numpy as np

    from parity.frameworks.keras import backends

    variable = keras.Variable(np.ones((64, 64), "float32"))
    backends.current().free(variable)
    assert variable.value.untyped_storage().nbytes() == 0
