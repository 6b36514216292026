"""A Keras subject made ready for one job."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from parity import backends
from parity.engines import cross_backend, engine_named
from parity.jobs import Job
from parity.judge.verdict import listed
from parity.keras_models import private
from parity.keras_models.names import variable_names
from parity.keras_models.recipe import Recipe, floats_as, random_layers
from parity.keras_models.reference import KerasReference, Twin, size_in_bytes
from parity.keras_models.signature import inputs_for
from parity.running.memory import refuse_if_too_large
from parity.running.sides import Candidate, Inputs, Reference, Side
from parity.running.starting import revealing, sgd_rate
from parity.spill import stored
from parity.subjects import KerasModel
from parity.trace import eps_of


def optimizer_name(subject: KerasModel) -> str | None:
    """Of the subject's own optimizer, if it has one."""
    own = subject.optimizer or getattr(subject.model, "optimizer", None)
    own = getattr(own, "inner_optimizer", own)
    return None if own is None else (own if isinstance(own, str) else type(own).__name__).lower()


class KerasExperiment:
    def __init__(self, job: Job, subject: KerasModel) -> None:
        model = subject.model
        refuse_if_too_large(job, sum(map(size_in_bytes, model.trainable_weights)))
        self._engine = engine = engine_named(job.engine)
        self.notes: list[str] = []
        self.resumes = engine.checkpoints
        if self.resumes and any(
            vars(each).get("lora_enabled") for each in private.all_layers(model)
        ):
            self.resumes = False
            self.notes.append("No checkpoint check: Keras saves LoRA merged into the kernel.")
        self.resume_size = 4 if job.world_size == 2 else 2
        self.eps = max(
            eps_of(layer.compute_dtype)
            for layer in private.all_layers(model)
            if keras.backend.is_float_dtype(layer.compute_dtype)
            and not isinstance(layer, keras.layers.InputLayer)
        )
        rng = np.random.default_rng(job.seed_for("start"))
        names = variable_names(model)
        start = stored(
            (names[id(v)], backends.current().to_numpy(v.value)) for v in model.variables
        )
        start |= revealing(
            {names[id(v)]: start[names[id(v)]] for v in model.trainable_weights}, rng
        )
        if not engine.reproduces_draws and (layers := random_layers(model)):
            self.notes.append(
                f"Random layers are off on both sides ({listed([each.name for each in layers])}): "
                f"{engine.name} does not draw what one device draws."
            )
        if engine.splits_batch:
            subject = self._with_even_batch(subject, job.world_size)
        nest, inputs = inputs_for(job, subject)
        self.inputs: Inputs = inputs
        sample = inputs.draw(np.random.default_rng(job.seed_for("sample")))
        self._recipe = Recipe(job, nest, start, random=engine.reproduces_draws, sample=sample)
        self._model = model

        own_optimizer = optimizer_name(subject)
        reference = self._reference(subject)
        self.reference: Reference = reference
        if own_optimizer is None and job.optimizer == "sgd":
            weights = {name: start[name] for name in reference.weights}
            rate = sgd_rate(weights, reference.observe(inputs.draw(rng)).trace, job.steps)
            reference.model.optimizer.learning_rate = rate
            self._recipe = replace(self._recipe, rate=rate)
        self._twin: Callable[[Recipe], Side] = functools.partial(Twin, mode=engine.mode)
        if engine.other_backend:
            self.reference = cross_backend.reference(self._recipe)
            self._twin = cross_backend.twin

    def twin(self) -> Side:
        return self._twin(replace(self._recipe, float64=True))

    def explained(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A result's fields, with what the engine knows of its failure added to the message."""
        explain, divergence = self._engine.explain, fields.get("first_divergence")
        if explain and divergence and (sentence := explain(self._recipe, self._model, divergence)):
            return fields | {"message": f"{fields['message']} {sentence}"}
        return fields

    @contextlib.contextmanager
    def candidate(self, world_size: int, float64: bool = False) -> Iterator[Candidate]:
        job = replace(self._recipe.job, world_size=world_size)
        with (
            floats_as("float64" if float64 else keras.config.floatx()),
            self._engine.candidate(replace(self._recipe, job=job, float64=float64)) as candidate,
        ):
            yield candidate

    def _with_even_batch(self, subject: KerasModel, world_size: int) -> KerasModel:
        size = subject.batch_size
        if subject.x is not None or size != KerasModel.batch_size or not size % world_size:
            return subject
        return replace(subject, batch_size=size + -size % world_size)

    def _reference(self, subject: KerasModel) -> KerasReference:
        subject = self._recipe.start_from(subject)
        self._recipe.compile(subject.model, subject, self._engine.mode)
        reference = KerasReference(self._recipe, subject.model)
        if self._engine.dense_gradients:
            note = (
                f"The reference's sparse gradients were made dense, as {self._engine.name}'s are: "
                "on sparse ones Keras' optimizers step wrongly where an id repeats."
            )
            backends.current().densify(subject.optimizer, lambda: self.notes.append(note))
        return reference
