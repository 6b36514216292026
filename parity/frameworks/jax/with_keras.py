"""Keras on jax."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend
import keras
import numpy as np

from parity.core.errors import CaseError
from parity.core.holdings import CollectiveLog
from parity.core.keys import Key
from parity.frameworks.jax import hlo, rounding
from parity.frameworks.jax.compiler_private import compiling_quickly as compiling_quickly
from parity.frameworks.jax.tensors import shards_of, with_shards
from parity.frameworks.keras import backends, private
from parity.frameworks.keras.backends import ROUNDING_SEED, Pass
from parity.frameworks.keras.capture import Tap
from parity.frameworks.keras.train_step import Data

RANKS_ARE_PROCESSES = False
TWIN_MODE = "compiled"  # eager compiles each operation by itself

State = tuple[Any, Any, Any, Any]
"""The values of the trainable, other, metrics' and optimizer's variables."""

rebuilding = reseeding_all_draws = contextlib.nullcontext


def to_numpy(tensor: Any) -> np.ndarray:
    return np.array(tensor)


def from_numpy(array: np.ndarray) -> Any:
    return jax.numpy.asarray(array, dtype=array.dtype if array.dtype == np.float64 else None)


def free(variable: Any) -> None:
    refill(variable, np.zeros(0, variable.dtype))


def refill(variable: Any, array: np.ndarray) -> None:
    private.assign_unchecked(variable, from_numpy(np.array(array)).block_until_ready())


def output_shapes(model: Any, x: Any) -> Any:
    with keras.StatelessScope():
        # Given the model itself, jax would keep the trace, and these weights, for as long as it.
        return jax.eval_shape(lambda x: model(x), x)


@contextlib.contextmanager
def calibrating(model: Any) -> Iterator[None]:
    """Unoptimised machine code takes a fifth of the time to make, which pays on small models."""
    small = sum(np.prod(each.shape) for each in model.weights) < 1_000_000
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", before or bool(small))
    try:
        with compiling_quickly():
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def reseed() -> None:
    """jax has no random state of its own."""


def optimizer_step(
    model: Any, optimizer: Any, weights: Sequence[Any]
) -> Callable[[Sequence[Any]], None]:
    apply = jax.jit(optimizer.stateless_apply, donate_argnums=(0, 2))

    def step(gradients: Sequence[Any]) -> None:
        slots = optimizer.variables
        with calibrating(model):
            new_weights, new_slots = apply(_values(slots), list(gradients), _values(weights))
        for variable, value in zip([*weights, *slots], [*new_weights, *new_slots], strict=True):
            variable.assign(value)

    return step


def densify(optimizer: Any, notify: Callable[[], None]) -> None:
    """Gradients are always dense."""


def local_ranks(world_size: int) -> tuple[int, ...]:
    return tuple(range(world_size))


def local_shards(tensor: Any) -> list[Any]:
    return [shard.data for shard in shards_of(tensor)]


def set_shards(variable: Any, shards: Sequence[np.ndarray]) -> None:
    variable.assign(with_shards(variable.value, shards))


def compiler() -> str:
    if jax.config.jax_disable_jit:
        raise CaseError("nothing would be compiled: jax_disable_jit is set")
    return "jax.jit"


class Gradients(backends.Gradients):
    def __init__(self, model: Any, *args: Any) -> None:
        super().__init__(model, *args)
        self._order: list[Key] = []
        self._built = False
        self._compiled = model.jit_compile and not model.run_eagerly
        self._program: Any = jax.jit(self._run) if self._compiled else self._run

    def __call__(self, batch: Mapping[str, Any]) -> Pass:
        with compiling_quickly():
            (loss, outputs, layers), (weights, inputs, taps) = self._program(
                *self._arguments(batch)
            )
        layers = {name: layers[name] for name in self._order}  # jax sorts a dict's keys
        return Pass(loss, outputs, layers, weights, inputs, taps)

    def collectives(self, batch: Mapping[str, Any], names: Sequence[str]) -> CollectiveLog | None:
        if not self._compiled:
            return None
        model = self.model
        named = {id(weight): name for weight, name in zip(model.weights, names, strict=True)}
        parameters = {
            f"{group}[{index}]": (named[id(variable)], int(np.prod(variable.shape)))
            for group, variables in [
                ("trainable", model.trainable_variables),
                ("others", model.non_trainable_variables),
            ]
            for index, variable in enumerate(variables)
            if id(variable) in named
        }
        with compiling_quickly():
            text = self._program.lower(*self._arguments(batch)).compile().as_text()
        return hlo.collective_log(text, parameters)

    def _arguments(self, batch: Mapping[str, Any]) -> tuple[Any, ...]:
        model = self.model
        if not self._built:
            private.build_symbolically(model, self.nest.unpack(batch))
            self._built = True
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.metrics_variables, model.optimizer.variables]
        return (*map(_values, groups), dict(batch))

    def _run(self, trainable: Any, others: Any, metrics: Any, slots: Any, batch: Any) -> Any:
        def forward(trainable: Any, inputs: Any, taps: Any) -> Any:
            # A cotangent is the gradient of a zero that is added to the layer's output.
            def tap(name: Key, output: Any) -> Any:
                if ROUNDING_SEED in batch:
                    output = rounding.in_a_graph(output, batch[ROUNDING_SEED])
                return output + taps[name] if name in taps else output

            state, data = (trainable, others, metrics, slots), self.nest.unpack({**batch, **inputs})
            scaled, (loss, outputs, layers) = self._forward(state, data, tap)
            self._order = list(layers)
            return scaled, (loss, outputs, layers)

        inputs = {name: batch[name] for name in self.nest.floats}
        taps = {}
        if self.cotangents:
            _, (_, _, layers) = jax.eval_shape(forward, trainable, inputs, {})
            taps = {
                name: jax.numpy.zeros(each.shape, each.dtype)
                for name, each in layers.items()
                if jax.numpy.issubdtype(each.dtype, jax.numpy.floating)
            }
        gradients, found = jax.grad(forward, (0, 1, 2), has_aux=True)(trainable, inputs, taps)
        return found, gradients

    def _forward(self, state: State, data: Data, tap: Tap) -> Any:
        *variables, slots = state
        with self.capture.outputs(jax.extend.core.get_opaque_trace_state, tap) as layers:
            scaled, (loss, outputs, *_) = self.model.compute_loss_and_updates(
                *variables, *data, training=True, optimizer_variables=slots
            )
        return scaled, (loss, outputs, layers)


def _values(variables: Sequence[Any]) -> list[Any]:
    return [variable.value for variable in variables]
