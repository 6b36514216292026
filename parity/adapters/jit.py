"""`jit`: the compiled model, against the same model run eagerly."""

import contextlib
import warnings
from contextlib import AbstractContextManager

from parity.core.errors import Skip
from parity.core.sides import Candidate, Remarks
from parity.core.wording import listed
from parity.frameworks.keras import backends
from parity.frameworks.keras.names import named_layers
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.side import KerasSide

_NO_GRAPH_REPLAY = "Graph capture and replay is skipped: it needs torch on a CUDA device."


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
    if (compiler := backends.current().compiler()) == "torch.compile":
        from parity.adapters.torch_compile import CompiledSide

        return contextlib.nullcontext(CompiledSide(recipe, model, _NO_GRAPH_REPLAY))

    class Side(KerasSide):
        def remarks(self) -> Remarks:
            return Remarks([f"The candidate runs under {compiler}.", _NO_GRAPH_REPLAY])

    return contextlib.nullcontext(Side(recipe, model))
