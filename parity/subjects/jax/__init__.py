"""A jax model as a subject: one training step on one device, against that step on a mesh."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from parity.core.jobs import Job
from parity.core.subject import Subject


@dataclass(frozen=True)
class JaxModel(Subject):
    """A pytree, or a Flax NNX or Equinox module, with its loss.

    Attributes:
        loss: `loss(params, *inputs)` gives a scalar. It may give a pair, whose second part has the
            new values of those leaves of `params` that are state, such as batch statistics.
        inputs: A tuple of the loss's other arguments, each a pytree.
        optimizer: An optax transformation or a name. It overrides `--optimizer`.
        shardings: A pytree prefix of `params`, of `PartitionSpec`s. What it leaves out is whole on
            every device.
        step: The candidate's own `step(params, opt_state, inputs, mesh)`, which returns
            `(params, opt_state, loss, gradients)`. Else it is the reference's step, sharded.
        shard_inputs: For each mesh axis that splits the batch, the dimension of the inputs that it
            splits. By default an axis named `data` splits dimension 0.
        save: `save(params, opt_state, folder)` writes a checkpoint into an empty folder.
        load: `load(params, opt_state, folder)` returns the pair that was saved. It is given the
            first values, on another mesh.
    """

    params: Any
    loss: Callable[..., Any]
    inputs: Any
    optimizer: Any = None
    shardings: Any = None
    step: Callable[..., Any] | None = None
    shard_inputs: Mapping[str, int] | None = None
    save: Callable[..., Any] | None = None
    load: Callable[..., Any] | None = None

    experiment_class = "parity.subjects.jax.experiment:JaxExperiment"
    engine_name = "jax-model"

    def default_backend(self, installed: tuple[str, ...]) -> str:
        return "jax"

    def settle(self, job: Job) -> Job | None:
        if job.backend != "jax":
            return None
        given = job.optimizer if self.optimizer is None else self.optimizer
        name = given.lower() if isinstance(given, str) else "custom"
        return replace(self.with_own_axes(job), optimizer=name)
