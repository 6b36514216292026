"""A model under `torch.compile`, which falls back to eager without a word and so is watched."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import torch

from parity.core.errors import CaseError, Skip
from parity.core.keys import Key
from parity.core.pieces import Piece, Value
from parity.core.sides import Batch, Observation, Remarks, Trace
from parity.core.wording import listed
from parity.frameworks.keras import backends
from parity.frameworks.keras.capture import Capture, models_outputs, wrapped_calls
from parity.frameworks.keras.names import named_layers
from parity.frameworks.torch import private as torch_private
from parity.subjects.keras.recipe import Recipe
from parity.subjects.keras.side import KerasSide


class CompiledSide(KerasSide):
    def __init__(self, recipe: Recipe, model: keras.Model, note_without_cuda: str) -> None:
        super().__init__(recipe, model)
        self._note_without_cuda = note_without_cuda
        self._runs: list[set[int]] = []
        """For each run of a compiled graph, the `id` of every argument."""
        self._forward = torch.compile(model.call)
        self._on_cuda = any(each.value.is_cuda for each in model.weights)

    def remarks(self) -> Remarks:
        with self._state_kept(training=True), self._watched("the forward pass") as runs:
            self._pass({name: self.devices.put(each) for name, each in self.recipe.sample.items()})
        read = set().union(*runs)
        eager = [key.name for key, each in self.weights.items() if id(each.value) not in read]
        if eager and len(eager) == len(self.weights):
            raise CaseError("torch.compile fell back to eager for every layer that has weights")
        notes = [f"The forward pass runs as {len(runs)} graph(s) of torch.compile."]
        if eager:
            notes.append(f"No compiled graph reads {listed(eager)}: it is unused, or runs eagerly.")
        replay = "Rank 1's copy of `output` is the replay of a captured CUDA graph."
        return Remarks([*notes, replay if self._on_cuda else self._note_without_cuda])

    def observe(self, batch: Batch) -> Observation[Value]:
        observation = super().observe(batch)
        trace = dict(observation.trace)
        for key, replayed in self._replayed(batch).items() if self._on_cuda else ():
            trace[key] = [Piece(0, trace[key]), Piece(1, replayed)]
        layers = [Key.of_layer(name) for name, _ in named_layers(self.model, into_built_in=False)]
        why = "reading a layer's output would break up the compiled graph"
        return replace(observation, trace=trace, left_out=dict.fromkeys(layers, why))

    def predict(self, batch: Batch) -> dict[Key, np.ndarray]:
        with self._watched("predict"):
            return super().predict(batch)

    def step(self, batch: Batch) -> Trace:
        with self._watched("the training step"):
            return super().step(batch)

    @functools.cached_property
    def _gradients(self) -> Any:
        def gradients(batch: Any) -> backends.Pass:
            with self._watched("the forward pass"):
                return self._pass(batch)

        return gradients

    def _pass(self, batch: Any) -> backends.Pass:
        """Autograd runs the backward graphs that were compiled with the forward ones."""
        nest, nothing = self.recipe.nest, Capture(keras.Layer())
        with wrapped_calls([("", self.model)], lambda _, __, *a, **k: self._forward(*a, **k)):
            return self._backend.Gradients(self.model, nothing, nest)(batch)

    @contextlib.contextmanager
    def _watched(self, what: str) -> Iterator[list[set[int]]]:
        self._runs = []
        runs = self._runs
        try:
            with torch.compiler.set_stance(force_backend=self._compiler):
                yield runs
        except RuntimeError as error:
            if "No working C++ compiler" in str(error):
                raise Skip("torch.compile needs a C++ compiler, and found none") from None
            raise
        if not runs:
            raise CaseError(f"torch.compile fell back to eager: {what} ran no compiled graph")

    @functools.cached_property
    def _compiler(self) -> Callable[..., Any]:
        def watched_inductor(graph: Any, examples: Sequence[Any]) -> Callable[..., Any]:
            compiled = torch_private.inductor(graph, examples)

            def run(*args: Any) -> Any:
                self._runs.append(set(map(id, args)))
                return compiled(*args)

            return run

        return watched_inductor

    def _replayed(self, batch: Batch) -> dict[Key, np.ndarray]:
        """Captured on one batch and replayed on another, so a value frozen at capture shows."""
        static = {name: self.devices.put(each) for name, each in self.recipe.sample.items()}
        x = self.recipe.nest.unpack(static)[0]
        graph, warm_up = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with self._state_kept(training=False), torch.no_grad():
            warm_up.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(warm_up):
                self.model.predict_step((x,))
            torch.cuda.current_stream().wait_stream(warm_up)
            with torch.cuda.graph(graph):
                outputs = self.model.predict_step((x,))
            for name, tensor in static.items():
                tensor.copy_(self.devices.put(batch[name]))
            graph.replay()
        return {key: self.devices.fetch(each) for key, each in models_outputs(outputs).items()}
