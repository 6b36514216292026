"""`jit`: the compiled model, against the same model run eagerly."""

import contextlib
import warnings
from contextlib import AbstractContextManager

from parity.engines.backends import runtime
from parity.errors import Skip
from parity.judge.verdict import listed
from parity.keras_models.names import named_layers
from parity.keras_models.recipe import Recipe
from parity.running.sides import Candidate


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    subject = recipe.build()
    model = subject.model
    with warnings.catch_warnings(record=True, action="always") as caught:
        recipe.compile(model, subject, "compiled")
    if not model.jit_compile:
        layers = [name for name, layer in named_layers(model) if not layer.supports_jit]
        said = " ".join(str(each.message) for each in caught).rstrip(".")
        why = f"supports_jit is False for {listed(layers)}" if layers else said
        raise Skip(f"Keras would run this model without compiling it: {why}")
    return contextlib.nullcontext(runtime().compiled_side(recipe, model))
