"""Makes a `TorchModule` ready for one job."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from parity import axes
from parity.backends.torch import to_numpy
from parity.errors import CaseError, UsageError
from parity.jobs import Job
from parity.judge.floors import distance
from parity.running.memory import refuse_if_too_large
from parity.running.ranks import on_ranks
from parity.running.sides import Arrays
from parity.running.starting import revealing, sgd_rate
from parity.spill import stored
from parity.subjects import TorchModule
from parity.torch_modules.candidate import ModuleCandidate
from parity.torch_modules.hooks import read_hooks
from parity.torch_modules.inputs import argument_names, given_inputs
from parity.torch_modules.passes import Pass, Settings, buffers_kept, watching
from parity.torch_modules.reference import ModuleReference, assign
from parity.torch_modules.start import Start, start_of
from parity.torch_modules.survey import Shape, parameters_of
from parity.trace import Key, eps_of, is_float
from parity.workers.process import RaisedError


def optimizer_name(subject: TorchModule) -> str | None:
    """Of the subject's own optimizer, for the job's id."""
    given = subject.optimizer
    if given is None or isinstance(given, str):
        return given and given.lower()
    kind = given if isinstance(given, type) else getattr(given, "func", type(given))
    is_class = isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    return kind.__name__.lower() if is_class else "custom"


def prepare(job: Job, subject: TorchModule) -> "ModuleExperiment":
    if not isinstance(subject.module, torch.nn.Module):
        raise CaseError(f"TorchModule takes a torch.nn.Module, not {type(subject.module).__name__}")
    for name in ("parallelize", "loss", "step"):
        given = getattr(subject, name)
        if not callable(given) and (given is not None or name == "parallelize"):
            raise CaseError(f"{name}= takes a function, not {type(given).__name__}")
    if not any(each.requires_grad for each in subject.module.parameters()):
        raise CaseError("the module has no trainable parameter: use parity.Pair for a function")
    if (size := subject.resume_world_size) is not None:
        try:
            axes.within("resume_world_size", size, 1, axes.MAX_WORLD_SIZE)
        except UsageError as error:
            raise CaseError(str(error)) from None
    trained = [each for each in subject.module.parameters() if each.requires_grad]
    refuse_if_too_large(job, sum(each.nbytes for each in trained if not is_lazy(each)))
    return ModuleExperiment(job, subject)


class ModuleExperiment:
    def __init__(self, job: Job, subject: TorchModule) -> None:
        self._job, self._subject, self._hooks = job, subject, read_hooks(subject.hooks)
        self.notes: list[str] = []
        if job.data or job.layout:
            self.notes.append("--data and --layout are not used: a TorchModule brings its own.")
        dtype = next(each.dtype for each in subject.module.parameters() if each.requires_grad)
        self.eps = max(eps_of(job.dtype), torch.finfo(dtype).eps)
        self.inputs = given_inputs(subject, dtype)
        names = argument_names(subject)
        compiled, seed = job.mode == "compiled", job.seed_for("draws")
        settings = Settings(job.dtype, compiled, seed, job.optimizer, names, self.inputs.nudged)
        self.reference = ModuleReference(subject, settings, parameters_of(subject.module))
        self._values, self._start = self._starting_values()
        self._survey_forward()
        self._draw_targets()
        self._survey_step()
        self._values = {}  # as large as the module, and the driver keeps a copy of its own
        self.resumes = not self._hooks.gather or bool(self._hooks.save)
        if not self.resumes:
            self.notes.append("Shards that are not DTensors need save and load hooks to be saved.")

    def twin(self) -> ModuleReference:
        return ModuleReference(self._subject, self._in_float64(), self.reference.survey)

    def candidate(self, world_size: int, float64: bool = False) -> AbstractContextManager[Any]:
        settings = self._in_float64() if float64 else self.reference.settings
        facts = (settings, self.reference.survey, self._start, self.inputs.batch)
        return on_ranks(world_size, ModuleCandidate, self._job, *facts)

    @cached_property
    def resume_size(self) -> int | None:
        """Another world size at which the sharded module works, if there is one."""
        size = self._job.world_size
        if not self.resumes:
            return None
        if self._subject.resume_world_size:
            return self._subject.resume_world_size
        # A single rank would hide a `load` hook that gives every rank the same shard.
        larger = [2 * size] if self._hooks.load and size <= 3 else []
        smaller = [each for each in range(size - 1, 1, -1) if size % each == 0][:1]
        for other in [*smaller, *larger, 1]:
            if other != size and self._works_at(other):
                return other
        self.notes.append(
            f"The checkpoint is reloaded on {size} ranks, since the sharded module works at no "
            "other world size that was tried. resume_world_size= names one."
        )
        return size

    def _works_at(self, world_size: int) -> bool:
        """Code that is written for one world size raises at another, or is plainly wrong."""
        try:
            with self.candidate(world_size) as candidate:
                found = candidate.observe(self.inputs.batch).trace
        except (CaseError, RaisedError):
            return False
        for key, expected in self._landmarks.items():
            for value in each if isinstance(each := found.get(key, expected), list) else [each]:
                if value is None or value.shape != expected.shape:
                    return False
                if distance(value, expected).two > self.eps**0.5 * distance(expected).two:
                    return False
        return Key("loss", "loss") in found

    def _in_float64(self) -> Settings:
        return replace(self.reference.settings, dtype="float64", compiled=False, loss_scale=1.0)

    def _starting_values(self) -> tuple[Arrays, Start]:
        module = self.reference.module
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        built = stored((name, to_numpy(each)) for name, each in tensors.items())
        survey, rng = self.reference.survey, np.random.default_rng(self._job.seed_for("jitter"))
        values = built | revealing({name: built[name] for name in survey.weights}, rng)
        assign(module, values)
        return values, start_of(values, [n for n in survey.parameters if values[n] is built[n]])

    def _survey_forward(self) -> None:
        """Finds the layers, the moving buffers and any randomness, from one forward pass."""
        reference, module = self.reference, self.reference.module
        modules = dict(module.named_modules())
        if not any(each.training for each in modules.values()):
            reference.survey = replace(reference.survey, training=frozenset())
        if not self._forward_draws() or self._subject.reproduces_draws:
            return
        owners = {name.rpartition(".")[0] for name in reference.survey.buffers}
        training = frozenset(name for name in owners if modules[name].training)
        reference.survey = replace(reference.survey, training=training)
        reference.survey.set_modes(module, modules)
        self.notes.append(
            "The module draws random numbers even in eval mode; both sides get the same seed."
            if self._forward_draws()
            else "Dropout and other random layers are off on both sides. If the sharded module "
            "draws the same masks from the same seed, say reproduces_draws=True."
        )

    def _forward_draws(self) -> bool:
        reference, module = self.reference, self.reference.module
        seen: dict[str, Any] = {}

        def see(name: str, tensor: Any) -> None:
            seen[name] = tensor.detach()

        with buffers_kept(module), watching(dict(module.named_modules()), see) as calls:
            run = Pass(self._subject, reference.settings, self.inputs.batch).forward(module)
            moved = self._moved_buffers()
        self._outputs = {name: to_numpy(each) for name, each in run.outputs.items()}
        if not any(map(is_float, self._outputs.values())):
            raise CaseError(f"the module returns {type(run.output).__name__}, with no float tensor")
        reference.survey = replace(
            reference.survey,
            buffers=moved,
            outputs={name: each.shape for name, each in self._outputs.items()},
            layers={name: tuple(each.shape) for name, each in seen.items()},
            narrow=frozenset(
                name for name, each in seen.items() if each.dtype in (torch.bfloat16, torch.float16)
            ),
            calls=dict(calls),
        )
        untouched = torch.Generator().manual_seed(reference.settings.seed).get_state()
        return not torch.equal(torch.get_rng_state(), untouched)

    def _draw_targets(self) -> None:
        if self._subject.target is None:
            rng = np.random.default_rng(self._job.seed_for("target"))
            for name, output in self._outputs.items():
                if is_float(output):
                    target = rng.standard_normal(output.shape, np.result_type(output, np.float32))
                    self.inputs.batch[name.replace("output", "target", 1)] = target

    def _survey_step(self) -> None:
        """Finds the loss scale, the rate and the optimizer's slots."""
        reference, batch = self.reference, self.inputs.batch
        if self._job.dtype == "mixed_float16":
            self._scale_loss()
        trace = reference.observe(batch).trace
        weights = {name: self._values[name] for name in reference.survey.weights}
        rate = sgd_rate(weights, trace, self._job.steps)
        reference.settings = replace(reference.settings, rate=rate)
        self._landmarks = {
            key: value
            for key, value in trace.items()
            if isinstance(value, np.ndarray) and key.layer in ("output", "loss")
        }
        gradients = {key.name: each for key, each in trace.items() if key.check == "gradient"}
        with buffers_kept(reference.module):
            reference.apply(gradients)  # type: ignore[arg-type]
            buffers = {**reference.survey.buffers, **self._moved_buffers()}
        slots = {name: each.shape for name, each in reference.state().slots.items()}
        reference.survey = replace(reference.survey, slots=slots, buffers=buffers)
        del reference.optimizer
        assign(reference.module, weights)

    def _moved_buffers(self) -> dict[str, Shape]:
        """Caches, which are not saved or change their shape, are no part of the state."""
        module, start = self.reference.module, self._values
        saved = module.state_dict().keys() & start.keys()
        return {
            name: start[name].shape
            for name, each in module.named_buffers()
            if name in saved
            and each.shape == start[name].shape
            and to_numpy(each).tobytes() != start[name].tobytes()
        }

    def _scale_loss(self) -> None:
        """A fixed scale that keeps small gradients from vanishing, well short of an overflow."""
        reference = self.reference
        for scale in (4096.0, 256.0, 16.0, 1.0):
            reference.settings = replace(reference.settings, loss_scale=16 * scale)
            values = reference.observe(self.inputs.batch).trace.items()
            gradients = [v for key, v in values if key.check == "gradient" and v is not None]
            if all(np.isfinite(each).all() for each in gradients):
                break
        reference.settings = replace(reference.settings, loss_scale=scale)
        self.notes.append(f"Both sides scale the loss by {scale:g} for the backward pass.")
