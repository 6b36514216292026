"""`cross-backend`: the job's backend, against a reference in a worker of another backend."""

import contextlib
from contextlib import AbstractContextManager

import keras

from parity.core.records import Divergence
from parity.core.sides import Candidate, Remarks
from parity.frameworks.keras import private
from parity.subjects.keras.other_backend import Portable, compiled_model
from parity.subjects.keras.recipe import Recipe


class _Candidate(Portable):
    def remarks(self) -> Remarks:
        return Remarks([f"The reference runs on {self.recipe.job.reference_backend}."])


def candidate(recipe: Recipe) -> AbstractContextManager[Candidate]:
    return contextlib.nullcontext(_Candidate(recipe, compiled_model(recipe)))


def explain(recipe: Recipe, model: keras.Model, failure: Divergence) -> str:
    job = recipe.job
    tables = [
        layer.name
        for layer in private.all_layers(model)
        if isinstance(layer, keras.layers.Embedding) and layer.name in failure.layer.split("/")
    ]
    sparse = "tensorflow" in (job.backend, job.reference_backend)
    if not (tables and sparse and failure.direction == "optimizer"):
        return ""
    return (
        f"On tensorflow the gradient of {tables[0]} is sparse, and Keras' optimizers don't first "
        "add up the rows of an id that repeats."
    )
