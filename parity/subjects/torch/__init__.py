"""A torch module as a subject: whole in this process, against its sharded form on real ranks."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from parity.core.axes import MAX_MICRO_BATCHES, within
from parity.core.jobs import Job
from parity.core.subject import Subject


@dataclass(frozen=True)
class TorchModule(Subject):
    """A `torch.nn.Module`; `parallelize(copy, mesh)` runs on every rank and returns it sharded.

    Attributes:
        inputs: A tuple of the module's arguments, or a dict of its keywords.
        loss: `loss(output)` or `loss(output, target)`; else mean squared error.
        optimizer: A name, a class, or a function of the parameters. It overrides `--optimizer`.
        hooks: The candidate's own code, as a dict or as attributes: `loss`, `backward`,
            `finish_gradients`, `optimizer`, `step`, `train_step`, `save`, `load`, `gather` and
            `rename`.
        target: For the loss; else it is drawn to suit the output.
        step: `step(module, optimizer)` in place of `optimizer.step()`, to clip for instance.
        split: Glob patterns of the parameters that are meant to be split; False if none is.
        reproduces_draws: Whether the candidate draws the reference's dropout masks from the same
            seed. If not, dropout is off on both sides.
        resume_world_size: At which the checkpoint is reloaded; else the harness finds one.
        shard_inputs: For each mesh axis that splits the batch, the dimension of the inputs and
            target that it splits. By default an axis named `data` splits dimension 0.
        resume_mesh: As `resume_world_size`, for a mesh with named axes.
        accumulate: Into how many micro-batches each rank cuts its batch. It overrides the flag.
        scheduler: A function of the optimizer; what it returns is stepped after each of its steps.
    """

    module: Any
    parallelize: Callable[[Any, Any], Any]
    inputs: Any
    loss: Callable[..., Any] | None = None
    optimizer: Any = None
    hooks: Any = None
    target: Any = None
    step: Callable[..., Any] | None = None
    split: tuple[str, ...] | bool = ()
    reproduces_draws: bool = False
    resume_world_size: int | None = None
    shard_inputs: Mapping[str, int] | None = None
    resume_mesh: Mapping[str, int] | None = None
    accumulate: int | None = None
    scheduler: Callable[..., Any] | None = None

    experiment_class = "parity.subjects.torch.experiment:ModuleExperiment"
    engine_name = "torch-module"

    @classmethod
    def from_transformers(cls, model: Any, **fields: Any) -> Self:
        """A transformers model under its own plans: tensor-parallel, and FSDP on an axis `data`.

        Without `inputs`, token ids are drawn, and a language model gets the next-token loss.
        """
        from parity.subjects.torch.pretrained import fields_for

        return cls(model, **fields_for(model, fields))

    @classmethod
    def adopt(cls, value: object) -> Self | None:
        models = sys.modules.get("transformers.modeling_utils")
        is_one = models and isinstance(value, models.PreTrainedModel)
        return cls.from_transformers(value) if is_one else None

    @property
    def title(self) -> str:
        return type(self.module).__name__

    def default_backend(self, installed: tuple[str, ...]) -> str:
        return "torch"

    def settle(self, job: Job) -> Job | None:
        if job.backend != "torch":
            return None
        from parity.subjects.torch.optimizers import name_of

        count = job.accumulate if self.accumulate is None else self.accumulate
        return replace(
            self.with_own_axes(job),
            optimizer=name_of(self.optimizer) or job.optimizer,
            accumulate=within("accumulate=", count, 1, MAX_MICRO_BATCHES),
        )
