"""A model under `torch.compile`, which falls back to eager without a word and so is watched."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import torch

from parity import backends
from parity.backends import torch_private
from parity.engines.backends import NO_GRAPH_REPLAY
from parity.errors import CaseError, Skip
from parity.judge.verdict import listed
from parity.keras_models.capture import Capture, named_leaves, wrapped_calls
from parity.keras_models.names import named_layers
from parity.keras_models.recipe import Recipe
from parity.keras_models.side import KerasSide
from parity.running.sides import Batch, Observation
from parity.trace import Key, Trace


class CompiledSide(KerasSide):
    def __init__(self, recipe: Recipe, model: keras.Model) -> None:
        super().__init__(recipe, model)
        self._runs: list[set[int]] = []
        """For each run of a compiled graph, the `id` of every argument."""
        self._forward = torch.compile(model.call)
        self._on_cuda = any(each.value.is_cuda for each in model.weights)

    def remarks(self) -> tuple[list[str], list[str]]:
        with self._state_kept(training=True), self._watched("the forward pass") as runs:
            self._pass({name: self.mesh.put(each) for name, each in self.recipe.sample.items()})
        read = set().union(*runs)
        eager = [name for name, each in self.weights.items() if id(each.value) not in read]
        if eager and len(eager) == len(self.weights):
            raise CaseError("torch.compile fell back to eager for every layer that has weights")
        notes = [f"The forward pass runs as {len(runs)} graph(s) of torch.compile."]
        if eager:
            notes.append(f"No compiled graph reads {listed(eager)}: it is unused, or runs eagerly.")
        replay = "Rank 1's copy of `output` is the replay of a captured CUDA graph."
        return [], [*notes, replay if self._on_cuda else NO_GRAPH_REPLAY]

    def observe(self, batch: Batch) -> Observation:
        observation = super().observe(batch)
        if self._on_cuda:
            for name, replayed in self._replayed(batch).items():
                compiled = observation.trace[key := Key("forward", name)]
                assert isinstance(compiled, np.ndarray)
                observation.trace[key] = [compiled, replayed]
        names = [name for name, _ in named_layers(self.model, into_built_in=False)]
        why = "reading a layer's output would break up the compiled graph"
        return replace(observation, left_out=dict.fromkeys(names, why))

    def predict(self, batch: Batch) -> dict[str, np.ndarray]:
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
            return self._backend.Gradients(self.model, nothing, nest, nest.floats, False)(batch)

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

    def _replayed(self, batch: Batch) -> dict[str, np.ndarray]:
        """Captured on one batch and replayed on another, so a value frozen at capture shows."""
        static = {name: self.mesh.put(each) for name, each in self.recipe.sample.items()}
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
                tensor.copy_(self.mesh.put(batch[name]))
            graph.replay()
        leaves = named_leaves("output", outputs)
        return {name: self.mesh.fetch(each) for name, each in leaves if each is not None}
