"""Finds out how a model with its own `train_step` is to be run, by trying it on spare copies."""

from dataclasses import replace

import keras
import numpy as np

from parity.core.errors import in_a_sentence, in_reference
from parity.frameworks.keras import backends, optimizers, train_step
from parity.frameworks.keras.names import variable_keys
from parity.subjects.keras import KerasModel
from parity.subjects.keras.inputs import KerasInputs
from parity.subjects.keras.recipe import OwnStep, Recipe
from parity.subjects.keras.signature import inputs_for


def fitted(recipe: Recipe, subject: KerasModel) -> tuple[Recipe, KerasInputs]:
    """The recipe with its batch and, if `call` and a loss don't describe the model, its step."""
    model = subject.model
    if not train_step.overrides(model, "train_step"):
        return _with_batch(recipe, subject, draw_targets=True)
    has_call = train_step.overrides(model, "call")
    holds_optimizers = any(
        name != optimizers.COMPILED and not name.endswith(f"/{optimizers.COMPILED}")
        for name in optimizers.optimizers_of(model)
    )
    usual = [_as_usual] if has_call and not holds_optimizers else []
    with_targets = [_with_drawn_targets] if has_call else []
    errors: list[Exception] = []
    for attempt in (*usual, _as_given, *with_targets):
        try:
            with in_reference(), backends.current().compiling_quickly():
                return attempt(recipe, subject)
        except Exception as error:
            errors.append(error)
    for other in errors[1:]:
        errors[0].add_note(f"With its batch in another form, it raises {in_a_sentence(other)}.")
    raise errors[0]


def _with_batch(
    recipe: Recipe, subject: KerasModel, draw_targets: bool
) -> tuple[Recipe, KerasInputs]:
    nest, inputs = inputs_for(recipe.job, subject, draw_targets)
    sample = inputs.draw(np.random.default_rng(recipe.job.seed_for("sample")))
    return replace(recipe, nest=nest, sample=sample), inputs


def _as_usual(recipe: Recipe, subject: KerasModel) -> tuple[Recipe, KerasInputs]:
    recipe, inputs = _with_batch(recipe, subject, draw_targets=True)
    model, data = _spare_model(recipe), recipe.nest.unpack(recipe.sample)
    model.train_on_batch(*data)
    model.predict_on_batch(data[0])
    return recipe, inputs


def _as_given(recipe: Recipe, subject: KerasModel) -> tuple[Recipe, KerasInputs]:
    recipe, inputs = _with_batch(recipe, subject, draw_targets=False)
    return replace(recipe, own_step=_own_step(recipe)), inputs


def _with_drawn_targets(recipe: Recipe, subject: KerasModel) -> tuple[Recipe, KerasInputs]:
    recipe, inputs = _with_batch(recipe, subject, draw_targets=True)
    return replace(recipe, own_step=_own_step(recipe)), inputs


def _own_step(recipe: Recipe) -> OwnStep:
    model = _spare_model(replace(recipe, own_step=OwnStep()))
    data, keys = recipe.nest.unpack(recipe.sample), variable_keys(model)
    with optimizers.withheld(model) as updates:
        train_step.fit_once(model, data)
    given = [(u.optimizer, tuple(keys[id(each)] for each in u.variables)) for u in updates]
    return OwnStep(
        trains=dict(reversed(given)),
        stepped_later=frozenset(key for _, weights in given[1:] for key in weights),
        no_inference=_why_no_inference(model, data[0]),
    )


def _why_no_inference(model: keras.Model, x: object) -> str:
    if not train_step.overrides(model, "call"):
        return "it has no `call`"
    try:
        model.predict_on_batch(x)
    except Exception as error:  # a GAN's `call` takes noise, and its step takes images
        return f"on the step's inputs it raises {in_a_sentence(error)}"
    return ""


def _spare_model(recipe: Recipe) -> keras.Model:
    subject = recipe.build()
    recipe.compile(subject.model, subject)
    return subject.model
