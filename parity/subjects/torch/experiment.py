"""Makes a `TorchModule` ready for one job."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from parity.calibrate.starting import revealing, sgd_rate
from parity.core.arrays import eps_of, identical, is_float, widened
from parity.core.blocks import Blocks
from parity.core.errors import CaseError
from parity.core.jobs import Job
from parity.core.keys import LOSS, Key
from parity.core.mesh import Mesh
from parity.core.pieces import Value, join
from parity.core.sides import Experiment, GivenInputs, Observation, StartOver, State, Trace
from parity.core.spill import stored
from parity.frameworks.torch import process
from parity.frameworks.torch.tensors import to_numpy
from parity.judge.constants import TARGET_SCALES
from parity.judge.floors import distance
from parity.launch.ranks import on_ranks
from parity.launch.remote import Remote
from parity.loop.memory import refuse_if_too_large
from parity.processes.worker import RaisedError
from parity.subjects.torch import TorchModule, resuming, splitting
from parity.subjects.torch.candidate import ModuleCandidate
from parity.subjects.torch.copies import Values, assign, park
from parity.subjects.torch.exact import ExactCandidate, ExactOwnStepCandidate, ExactReference
from parity.subjects.torch.hooks import asks_for, read_hooks
from parity.subjects.torch.inputs import argument_names, arguments_in, given_inputs
from parity.subjects.torch.own_step import OwnStepCandidate
from parity.subjects.torch.passes import Pass, Settings, buffers_kept, target_name, watching
from parity.subjects.torch.reference import ModuleReference
from parity.subjects.torch.start import Start
from parity.subjects.torch.survey import key_of, parameters_of

_SAMPLED = 256


class ModuleExperiment(Experiment):
    inputs: GivenInputs
    reference: ModuleReference
    _exact = False

    def __init__(self, job: Job, subject: TorchModule, policy: str = "") -> None:
        """`policy` is the 16-bit dtype that the sharded module has turned out to cast to."""
        _refuse_if_unfit(job, subject)
        self._job, self._subject, self._hooks = job, subject, read_hooks(subject.hooks)
        self._resume_mesh = resuming.asked_for(subject, job.mesh)
        self.notes = []
        if job.data or job.layout:
            self.notes.append("--data and --layout are not used: a TorchModule brings its own.")
        dtype = next(each.dtype for each in subject.module.parameters() if each.requires_grad)
        computes_in = f"mixed_{policy}" if policy and job.dtype == "float32" else job.dtype
        if computes_in != job.dtype:
            self.notes.append(
                f"FSDP's mixed-precision policy casts to {policy}, so this is judged as a 16-bit "
                "run, against the reference under autocast."
            )
        self.eps = max(eps_of(computes_in), eps_of(policy or "float64"), torch.finfo(dtype).eps)
        own_step = self._hooks.train_step
        self.guessed = ("layer", "output") if own_step else ("layer",) if self._hooks.rename else ()
        if own_step and job.accumulate > 1 and not asks_for(own_step, "accumulate"):
            self.notes.append(
                "train_step is the whole step, so it makes its own micro-batches. An argument "
                "named accumulate is given their number."
            )
        self.inputs = given_inputs(subject, dtype)
        names = argument_names(subject)
        compiled, seed = job.mode == "compiled", job.seed_for("draws")
        settings = Settings(computes_in, compiled, seed, job.optimizer, names, self.inputs.nudged)
        settings = replace(settings, accumulate=job.accumulate, policy=policy)
        self.reference = ModuleReference(subject, settings, parameters_of(subject.module), {})
        self._values, self._parked = self._starting_values()
        self._survey_forward()
        self._survey_splits()
        self._draw_targets()
        self._can_clip = self._make_it_clip()
        self._survey_step()
        self.steps_on_gradients = not (self.reference.survey.buffers or subject.step)
        self.resumes = not self._hooks.gather or bool(self._hooks.save)
        if not self.resumes:
            self.notes.append("Shards that are not DTensors need save and load hooks to be saved.")

    def twin(self) -> ModuleReference:
        kind = ExactReference if self._exact else ModuleReference
        return kind(self._subject, self._in_float64(), self.reference.survey, self._parked)

    def exactly(self) -> "ModuleExperiment | None":
        if self.reference.settings.policy:
            return None
        exact = copy.copy(self)
        exact._exact = True
        return exact

    @contextlib.contextmanager
    def candidate(self, mesh: Mesh, float64: State | None = None) -> Iterator[Remote]:
        settings, start = self.reference.settings, Start(self._values)
        if float64 is not None:
            if settings.policy:
                raise CaseError(f"FSDP's policy casts to {settings.policy} all the same")
            settings = self._in_float64()
            finer = {key.name: each for key, each in float64.items()}
            rest = [
                name for name in self._parked if name not in finer and is_float(self._values[name])
            ]
            finer |= stored((name, widened(self._values[name])) for name in rest)
            start = replace(start, in_float64=finer)
        kind = OwnStepCandidate if self._hooks.train_step else ModuleCandidate
        if self._exact:
            kind = ExactOwnStepCandidate if self._hooks.train_step else ExactCandidate
        facts = (settings, self.reference.survey, start, self.inputs.batch)
        with on_ranks(mesh.size, kind, self._job, mesh, *facts) as ranks:
            if (policy := ranks.first("policy")) == settings.policy:
                yield ranks
                return
        if settings.policy or mesh != self._job.mesh:
            raise CaseError(f"FSDP has another mixed-precision policy on the mesh {mesh}")
        raise StartOver(partial(ModuleExperiment, self._job, self._subject, policy))

    def begin_step(self, step: int) -> None:
        self.reference.steps_before = step - 1

    def clipped(self, gradients: Trace) -> bool | None:
        return self.reference.changed_gradients if self._can_clip else None

    def resume_mesh(self) -> Mesh:
        """Another mesh on which the sharded module works, if there is one."""
        mesh = self._job.mesh
        others = filter(self._works_on, resuming.to_try(mesh, own_loading=bool(self._hooks.load)))
        if other := self._resume_mesh or next(others, None):
            return other
        what, field = ("mesh", "resume_mesh") if mesh.names else ("world size", "resume_world_size")
        self.notes.append(
            f"The checkpoint is reloaded on {mesh.size} ranks, since the sharded module works with "
            f"no other {what} that was tried. {field}= names one."
        )
        return mesh

    def _works_on(self, mesh: Mesh) -> bool:
        """Code that is written for one mesh raises on another, or is plainly wrong."""
        try:
            with self.candidate(mesh) as candidate:
                seen = candidate.observe(self.inputs.batch)
        except (CaseError, RaisedError):
            return False
        if not (right := self._is_right(seen)):
            self.wrong_meshes += (mesh,)
        return right

    def _is_right(self, seen: Observation[Value]) -> bool:
        for key, expected in self._first_results.items():
            joined = join(seen.trace.get(key, expected if key in seen.left_out else None))
            limit = self.eps**0.5 * distance(expected).two
            if joined.first is None or any(
                each.shape != expected.shape or distance(each, expected).two > limit
                for each in joined.copies
            ):
                return False
        ours, limit = self._first_gradients, self.eps**0.5 * _norm(self._first_gradients.values())
        theirs = {key: _sample(join(seen.trace.get(key)).first) for key in ours}
        return _norm(theirs[key] - ours[key] for key in ours) <= limit

    def _in_float64(self) -> Settings:
        return replace(self.reference.settings, dtype="float64", compiled=False, loss_scale=1.0)

    def _starting_values(self) -> tuple[Values, Values]:
        """All of them, and those that the subject's own module keeps on disk from now on."""
        module = self.reference.module
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        built = stored((name, to_numpy(each)) for name, each in tensors.items())
        survey, rng = self.reference.survey, np.random.default_rng(self._job.seed_for("jitter"))
        weights = revealing({key: built[key.name] for key in survey.weights}, rng)
        values = built | {key.name: each for key, each in weights.items()}
        assign(module, values.items())
        return values, park(self._subject.module, built)

    def _survey_forward(self) -> None:
        """Finds the layers, the moving buffers and any randomness, from one forward pass."""
        reference, module = self.reference, self.reference.module
        modules = dict(module.named_modules())
        if not any(each.training for each in modules.values()):
            reference.survey = replace(reference.survey, training=frozenset())
        self.random = self._forward_draws()
        if not self.random or self._subject.reproduces_draws:
            return
        owners = {name.rpartition(".")[0] for name in reference.survey.buffers}
        training = frozenset(name for name in owners if modules[name].training)
        reference.survey = replace(reference.survey, training=training)
        reference.survey.set_modes(module, modules)
        self.random = self._forward_draws()
        self.notes.append(
            "The module draws random numbers even in eval mode; both sides get the same seed."
            if self.random
            else "Dropout and other random layers are off on both sides. If the sharded module "
            "draws the same masks from the same seed, say reproduces_draws=True."
        )

    def _forward_draws(self) -> bool:
        reference, module = self.reference, self.reference.module
        seen: dict[Key, torch.Tensor] = {}
        call_of: dict[Key, int] = {}

        def see(key: Key, tensor: torch.Tensor) -> None:
            seen[key], call_of[key] = tensor.detach(), calls[key.layer]

        with buffers_kept(module), watching(dict(module.named_modules()), see) as calls:
            run = Pass(self._subject, reference.settings, self.inputs.batch).forward(module)
            moved = self._moved_buffers()
        self._outputs = {key: to_numpy(each) for key, each in run.outputs.items()}
        if not any(map(is_float, self._outputs.values())):
            raise CaseError(f"the module returns {type(run.output).__name__}, with no float tensor")
        variables = {
            key: shape for key, shape in reference.survey.shapes.items() if key.is_variable
        }
        reference.survey = replace(
            reference.survey,
            buffers=moved,
            shapes=variables
            | {key: tuple(each.shape) for key, each in (seen | run.outputs).items()},
            narrow=frozenset(
                k
                for k, each in (seen | run.outputs).items()
                if each.dtype in (torch.bfloat16, torch.float16)
            ),
            calls=dict(calls),
            call_of=call_of,
        )
        after = process.random_state()
        process.seed(reference.settings.seed)
        return after != process.random_state()

    def _survey_splits(self) -> None:
        """Finds where the batch's blocks lie in the inputs, targets and layers' outputs."""
        subject, reference, batch = self._subject, self.reference, self.inputs.batch
        inputs = {name: batch[name] for name in arguments_in(subject)}
        own_step = bool(self._hooks.train_step)
        if not (splits := splitting.splits_for(self._job, subject.shard_inputs, inputs, own_step)):
            return
        given = {
            n: splitting.layout_of_given(a, splits, flattened=n not in inputs)
            for n, a in batch.items()
        }
        layouts = splitting.layouts_of_results(
            reference.forward, batch, given, splits, self._job, self.eps
        )
        for key, output in self._outputs.items():
            cut = any(split.axes or split.micro > 1 for split in splits)
            if cut and subject.loss is None and is_float(output) and key not in layouts:
                raise CaseError(
                    f"{key.name} has no dimension for the blocks of the batch, so the default "
                    "loss can't be split: pass loss="
                )
            if subject.target is None:
                given[target_name(key)] = layouts.get(key, ())
        reference.survey = replace(
            reference.survey, splits=splits, batch_layouts=given, layouts=layouts
        )

    def _draw_targets(self) -> None:
        if self._subject.target is None:
            rng = np.random.default_rng(self._job.seed_for("target"))
            for key, output in self._outputs.items():
                if is_float(output):
                    target = rng.standard_normal(output.shape, np.result_type(output, np.float32))
                    self.inputs.batch[target_name(key)] = target

    def _make_it_clip(self) -> bool:
        """Whether the subject's `step` clips large gradients. Drawn targets grow until it does."""
        if not self._subject.step:
            return False
        reference, batch = self.reference, self.inputs.batch

        def clips(gradients: Trace) -> bool:
            with buffers_kept(reference.module):
                reference.apply(gradients)
            reference.forget_steps()
            assign(reference.module, self._values.items())
            clipped, reference.changed_gradients = reference.changed_gradients, False
            return clipped

        drawn = [name for name in map(target_name, self._outputs) if name in batch]
        for scale in TARGET_SCALES if self._subject.target is self._subject.loss is None else (1,):
            larger = {name: scale * batch[name] for name in drawn if scale > 1}
            if clips(trace := reference.observe(batch | larger).trace):
                batch.update(larger)
                return True
        return clips(
            {k: np.full_like(v, TARGET_SCALES[-1]) for k, v in trace.items() if v is not None}
        )

    def _survey_step(self) -> None:
        """Finds the loss scale, the rate and the optimizer's slots."""
        reference, batch = self.reference, self.inputs.batch
        if reference.settings.dtype == "mixed_float16" and not self._hooks.train_step:
            self._scale_loss()
        trace = reference.observe(batch).trace
        weights = {key: self._values[key.name] for key in reference.survey.weights}
        reference.settings = replace(
            reference.settings, rate=sgd_rate(weights, trace, self._job.steps)
        )
        found = {key: value for key, value in trace.items() if value is not None}
        self._first_results = {k: v for k, v in found.items() if k.role in ("output", "loss")}
        self._first_gradients = {k: _sample(v) for k, v in found.items() if k.role == "weight"}
        self._note_if_micro_batches_differ(found[LOSS])
        with buffers_kept(reference.module):
            reference.apply(trace)
            buffers = {**reference.survey.buffers, **self._moved_buffers()}
        reference.survey = replace(reference.survey, buffers=buffers)
        reference.survey = replace(
            reference.survey,
            shapes={
                **reference.survey.shapes,
                **{k: v.shape for k, v in reference.state().items()},
            },
            loss_dtype=str(found[LOSS].dtype),
            loss=float(found[LOSS]),
            input_gradients=_norm(v for k, v in found.items() if k.role == "input"),
        )
        subject = self._subject
        if subject.scheduler or subject.step or not isinstance(subject.optimizer, str | None):
            with buffers_kept(reference.module):
                reference.survey_schedule(trace, self._job.steps)
        reference.forget_steps()
        reference.changed_gradients = False
        assign(reference.module, ((key.name, each) for key, each in weights.items()))

    def _note_if_micro_batches_differ(self, whole: np.ndarray) -> None:
        reference, count = self.reference, self._job.accumulate
        if count == 1 or self._hooks.train_step or self._hooks.loss:
            return
        survey, batch = reference.survey, self.inputs.batch
        unsplit = Blocks([replace(each, axes=()) for each in survey.splits], self._job.mesh, 0)
        parts = [each.take(batch, survey.batch_layouts) for each in unsplit.micro_batches()]
        losses = [np.asarray(reference.probe(each).trace[LOSS], float) for each in parts]
        if losses and not math.isclose(
            mean := np.mean(losses), float(whole), rel_tol=self.eps**0.5
        ):
            self.notes.append(
                f"Even on one device, the mean loss of {count} micro-batches is {mean:.6g} and "
                f"the whole batch's {float(whole):.6g}: the loss is not a mean over samples that "
                "weigh alike, or samples affect each other, as under batch statistics."
            )

    def _moved_buffers(self) -> dict[str, Key]:
        """Caches, which are not saved or change their shape, are no part of the state."""
        module, start = self.reference.module, self._values
        saved = module.state_dict().keys() & start.keys()
        return {
            name: key_of(name, "buffer")
            for name, each in module.named_buffers()
            if name in saved
            and each.shape == start[name].shape
            and not identical(to_numpy(each), start[name])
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


def _sample(gradient: np.ndarray | None) -> np.ndarray:
    """A few of its entries, evenly spaced."""
    if gradient is None or not gradient.size:
        return np.zeros(_SAMPLED)
    return gradient.flat[np.linspace(0, gradient.size - 1, _SAMPLED, dtype=int)].astype(float)


def _norm(tensors: Iterable[np.ndarray | None]) -> float:
    return math.hypot(*(distance(each).two for each in tensors if each is not None))


def _refuse_if_unfit(job: Job, subject: TorchModule) -> None:
    if not isinstance(subject.module, torch.nn.Module):
        raise CaseError(f"TorchModule takes a torch.nn.Module, not {type(subject.module).__name__}")
    for name in ("parallelize", "loss", "step", "scheduler"):
        given = getattr(subject, name)
        if not callable(given) and (given is not None or name == "parallelize"):
            raise CaseError(f"{name}= takes a function, not {type(given).__name__}")
    if not (trained := [each for each in subject.module.parameters() if each.requires_grad]):
        raise CaseError("the module has no trainable parameter: use parity.Pair for a function")
    refuse_if_too_large(job, sum(each.nbytes for each in trained if not is_lazy(each)))
