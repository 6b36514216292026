"""A Keras subject made ready for one job."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import keras
import numpy as np

from parity.calibrate.expectation import Expectation
from parity.calibrate.starting import revealing, sgd_rate
from parity.core import sides
from parity.core.arrays import eps_of
from parity.core.errors import Skip
from parity.core.jobs import Job
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.pieces import Value, join
from parity.core.results import Result
from parity.core.sides import Candidate, Experiment, State, Trace
from parity.core.spill import stored
from parity.core.wording import listed
from parity.frameworks.keras import backends, dropout, hub, private
from parity.frameworks.keras.names import variable_keys
from parity.frameworks.keras.nest import Nest
from parity.frameworks.keras.state import floats_as
from parity.judge.constants import NARROW_EPS, TARGET_SCALES
from parity.judge.floors import distance
from parity.judge.verdict import Verdict
from parity.loop.memory import refuse_if_too_large
from parity.subjects.keras import KerasModel, accumulation, meshes, other_backend, step_trial
from parity.subjects.keras.exactness import Exactness
from parity.subjects.keras.inputs import KerasInputs
from parity.subjects.keras.one_pass import OnePass
from parity.subjects.keras.recipe import OwnStep, Recipe, size_in_bytes
from parity.subjects.keras.reference import KerasReference, Twin
from parity.subjects.keras.registry import engine_named


class KerasExperiment(Experiment):
    reruns_cheaply = False  # the candidate is compiled again

    def __init__(self, job: Job, subject: KerasModel) -> None:
        model = subject.model
        refuse_if_too_large(job, sum(map(size_in_bytes, model.trainable_weights)))
        self._engine = engine = engine_named(job.engine)
        self.notes = []
        if hub.drop_preprocessor(model):
            self.notes.append("The task's preprocessor is left out: inputs go to the model itself.")
        self.resumes = engine.checkpoints
        if self.resumes and any(
            vars(each).get("lora_enabled") for each in private.all_layers(model)
        ):
            self.resumes = False
            self.notes.append("No checkpoint check: Keras saves LoRA merged into the kernel.")
        self.eps = max(
            eps_of(layer.compute_dtype)
            for layer in private.all_layers(model)
            if keras.backend.is_float_dtype(layer.compute_dtype)
            and not isinstance(layer, keras.layers.InputLayer)
        )
        rng = np.random.default_rng(job.seed_for("start"))
        keys = variable_keys(model)
        start = stored((keys[id(v)], backends.current().to_numpy(v.value)) for v in model.variables)
        start |= revealing({keys[id(v)]: start[keys[id(v)]] for v in model.trainable_weights}, rng)
        layers = dropout.random_layers(model)
        draws = engine.reproduces_draws and job.accumulate == 1
        self.random = bool(layers) and draws
        if layers and not self.random:
            other = "a micro-batch" if engine.reproduces_draws else engine.name
            self.notes.append(
                f"Random layers are off on both sides ({listed([each.name for each in layers])}): "
                f"{other} does not draw what one device draws."
            )
        replicas = engine.batch_shares(job.mesh)
        subject = self._with_even_batch(subject, replicas * job.accumulate)
        recipe = Recipe(job, Nest(), start, random=draws, dense_gradients=engine.dense_gradients)
        self._recipe, inputs = step_trial.fitted(recipe, subject)
        if own := self._recipe.own_step:
            self._take_own_step(own)
        self._model = model

        own_optimizer = subject.optimizer_name
        reference = self._reference(subject)
        self.reference = reference
        if job.accumulate > 1:
            accumulation.refuse_other_step(reference.model, job.accumulate)
            accumulation.refuse_uneven(self._recipe.sample, job.accumulate, replicas)
            self.notes.append(
                f"Each of the candidate's steps takes {job.accumulate} micro-batches, through "
                "gradient_accumulation_steps: `update`, `state` and the reported loss judge that."
            )
        self.inputs = inputs = self._make_it_clip(reference, inputs, job.seed_for("batches"))
        if own_optimizer is None and job.optimizer == "sgd":
            weights = {key: start[key] for key in reference.weights}
            rate = sgd_rate(weights, reference.observe(inputs.draw(rng)).trace, job.steps)
            reference.model.optimizer.learning_rate = rate
            self._recipe = replace(self._recipe, rate=rate)
            # Where modes or backends are compared, so are their training steps.
            if self.eps < NARROW_EPS and not (engine.mode or engine.other_backend):
                self.steps_on_gradients = reference.steps_on_gradients = reference.has_plain_step()
        self._twin: Callable[[Recipe], sides.Twin] = functools.partial(Twin, mode=engine.mode)
        if engine.other_backend:
            self.reference = other_backend.reference(self._recipe)
            self._twin = other_backend.twin
        self._exactness = Exactness(self._recipe) if engine.exact else None
        self._step = 1

    def begin_step(self, step: int) -> None:
        self._step = step

    @functools.cached_property
    def _one_pass(self) -> OnePass:
        return OnePass(self, self._recipe.start, self._recipe.job.accumulate)

    def twin(self) -> sides.Twin:
        return self._twin(replace(self._recipe, float64=True))

    def resume_mesh(self) -> Mesh:
        return meshes.to_resume_on(self._recipe.job.mesh)

    def annotated(self, result: Result) -> Result:
        explain, divergence = self._engine.explain, result.first_divergence
        if explain and divergence and (sentence := explain(self._recipe, self._model, divergence)):
            result.message += f" {sentence}"
        return result

    @contextlib.contextmanager
    def candidate(self, mesh: Mesh, float64: State | None = None) -> Iterator[Candidate]:
        job = replace(self._recipe.job, mesh=mesh)
        recipe = replace(self._recipe, job=job, accumulate=job.accumulate)
        if float64 is not None:
            recipe = replace(recipe, float64=True, start=recipe.start | float64)
        with (
            floats_as("float64") if recipe.float64 else contextlib.nullcontext(),
            backends.current().calibrating(self._model)
            if recipe.float64
            else contextlib.nullcontext(),
            self._engine.candidate(recipe) as candidate,
        ):
            if job.accumulate == 1:
                yield candidate
            else:
                yield cast(Candidate, accumulation.Accumulating(candidate, job.accumulate))

    def check_pass(
        self,
        verdict: Verdict,
        expectation: Expectation,
        candidate: Candidate,
        found: Mapping[Key, Value],
    ) -> None:
        if self._exactness:
            state: Any = self._recipe.start
            if self._step > 1:
                state = {key: join(value).first for key, value in candidate.state().items()}
            self._exactness.judge(verdict, self._step, state, expectation.batch, found)
        # Before a step in micro-batches. What has failed by then needed none, and stands.
        count = self._recipe.job.accumulate
        if count > 1 and (reason := self._one_pass.objection(expectation)):
            skip = accumulation.not_one_pass(count, reason)
            if not verdict.failed():
                raise skip
            verdict.note(f"Pass over the failures of the step, since {skip}.")

    def clipped(self, gradients: Trace) -> bool | None:
        optimizer = getattr(self._model.optimizer, "inner_optimizer", self._model.optimizer)
        sizes = [
            distance(v) for key, v in gradients.items() if key.role == "weight" and v is not None
        ]
        reached = {
            "global_clipnorm": math.hypot(*(each.two for each in sizes)),
            "clipnorm": max((each.two for each in sizes), default=0.0),
            "clipvalue": max((each.largest for each in sizes), default=0.0),
        }
        over = [
            size > limit
            for name, size in reached.items()
            if (limit := getattr(optimizer, name, None))
        ]
        return any(over) if over else None

    def _take_own_step(self, own: OwnStep) -> None:
        engine = self._engine
        if not engine.runs_own_steps or engine.batch_shares(self._recipe.job.mesh) > 1:
            raise Skip(
                "a model that is defined by its train_step is judged only under the "
                "tensor-parallel engines, with no data axis"
            )
        self.notes.append(
            "The model is judged through its own train_step: `gradient` is what that gives to its "
            "optimizers, and `loss` is the sum of the losses in its logs."
        )
        if own.no_inference:
            self.notes.append(f"The model's output in inference is not judged: {own.no_inference}.")

    def _make_it_clip(
        self, reference: KerasReference, inputs: KerasInputs, batch_seed: int
    ) -> KerasInputs:
        """Where the targets are ours to draw, larger ones give gradients that reach the limit."""
        targets = [n for n in keras.tree.flatten(self._recipe.nest.y) if n in inputs.fields]
        if self.clipped({}) is None or not targets:
            return inputs
        for scale in TARGET_SCALES:
            scaled = {name: replace(inputs.fields[name], scale=scale) for name in targets}
            larger = replace(inputs, fields={**inputs.fields, **scaled})
            if self.clipped(
                reference.observe(larger.draw(np.random.default_rng(batch_seed))).trace
            ):
                return larger
        return inputs

    def _with_even_batch(self, subject: KerasModel, parts: int) -> KerasModel:
        size = subject.batch_size
        if subject.x is not None or size != KerasModel.batch_size or not size % parts:
            return subject
        return replace(subject, batch_size=size + -size % parts)

    def _reference(self, subject: KerasModel) -> KerasReference:
        subject = self._recipe.start_from(subject)
        note = (
            f"The reference's sparse gradients were made dense, as {self._engine.name}'s are: "
            "on sparse ones Keras' optimizers step wrongly where an id repeats."
        )
        self._recipe.compile_reference(subject, self._engine.mode, lambda: self.notes.append(note))
        return KerasReference(self._recipe, subject.model)
