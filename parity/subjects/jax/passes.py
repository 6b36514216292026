"""The forward and backward pass as a pure function, and what its trace shows."""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from parity.core.errors import in_reference
from parity.core.keys import Key
from parity.frameworks.jax import jaxprs
from parity.frameworks.jax.trees import Arrays, Values
from parity.subjects.jax.model import Model
from parity.subjects.jax.outputs import outputs_of

LOSS = Key.named("loss", "loss")
"""It is the model's only output, so it is what the float64 twin has to agree on."""


class Pass(NamedTuple):
    loss: jax.Array
    gradients: Values
    """Under the keys of the weights."""
    buffers: Values
    """Those that it may have moved."""
    cotangents: Values


@dataclass(frozen=True)
class Passes:
    model: Model
    cast_to: str = ""
    """The dtype in which the loss gets the weights and the float inputs, if not their own."""

    def plain(self, values: Values, batch: Arrays, watched: Collection[str] = ()) -> Pass:
        """The gradients of the `watched` inputs are its cotangents."""

        def forward(weights: Values, inputs: Arrays) -> tuple[jax.Array, Values]:
            weights, inputs = jax.tree.map(self._cast, (weights, {**batch, **inputs}))
            return self.model.loss(values | weights, inputs)

        weights = {key: values[key] for key in self.model.weights.values()}
        differentiated = jax.value_and_grad(forward, (0, 1), has_aux=True)
        (loss, moved), (gradients, inputs) = differentiated(weights, {n: batch[n] for n in watched})
        buffers = {key: jnp.asarray(each, values[key].dtype) for key, each in moved.items()}
        return Pass(loss, gradients, buffers, {Key.of_input(n): v for n, v in inputs.items()})

    def outputs(self, values: Values, batch: Arrays) -> OrderedDict[Key, jax.Array]:
        """Of the layers of a Flax model. jax would sort the keys of a plain dict."""
        weights = {key: values[key] for key in self.model.weights.values()}
        weights, batch = jax.tree.map(self._cast, (weights, dict(batch)))
        return OrderedDict(outputs_of(lambda: self.model.loss(values | weights, batch)[0]))

    def with_cotangents(self, values: Values, batch: Arrays) -> Pass:
        """Of the float inputs and of the rows that ids look up, for finding ties by sample."""
        rows: Values = {}

        def visit(
            equation: JaxprEqn, operands: list[jax.Array], results: list[jax.Array]
        ) -> list[jax.Array]:
            if equation.primitive.name == "scatter-add":  # the transpose of a lookup
                rows[Key.of_layer("lookup", len(rows) + 1)] = operands[2]
            return results

        nudged = sorted(self.model.arguments.inputs.nudged)
        found = jaxprs.visited(lambda v, b: self.plain(v, b, nudged), visit, values, batch)
        return found._replace(cotangents=found.cotangents | rows)

    def accumulated(self, values: Values, batch: Arrays, count: int, blocks: int) -> Pass:
        """Each of the batch's `blocks` goes through in `count` equal parts."""

        def in_parts(array: jax.Array) -> jax.Array:
            parts = array.reshape(blocks, count, -1, *array.shape[1:]).swapaxes(0, 1)
            return parts.reshape(count, -1, *array.shape[1:])

        def add(carried: tuple[Values, Values], part: Arrays) -> tuple[object, jax.Array]:
            total, buffers = carried
            found = self.plain(values | buffers, {**batch, **part})
            total = jax.tree.map(lambda a, b: a + b / count, total, found.gradients)
            return (total, buffers | found.buffers), found.loss / count

        samples = (self.model.arguments.samples,)
        parts = {name: in_parts(each) for name, each in batch.items() if each.shape[:1] == samples}
        zeros = {key: jnp.zeros_like(values[key]) for key in self.model.weights.values()}
        buffers = {key: each for key, each in values.items() if key.role == "buffer"}
        (gradients, buffers), losses = jax.lax.scan(add, (zeros, buffers), parts)
        return Pass(losses.sum(), gradients, buffers, {})

    def _cast(self, array: jax.Array) -> jax.Array:
        real = jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(self.cast_to) if self.cast_to and real else array


@dataclass(frozen=True)
class Survey:
    order: list[Key]
    """The weights, as the backward pass finishes their gradients."""
    random: bool
    narrow: str
    """The 16-bit dtype in which the loss itself multiplies matrices, if it does."""
    moves_statistics: bool

    @classmethod
    def of(cls, model: Model) -> "Survey":
        with in_reference():
            trace = jax.make_jaxpr(Passes(model).plain, return_shape=True)
            closed, shapes = trace(model.start, model.arguments.inputs.batch)
        jaxpr = closed.jaxpr
        made = {id(each): at for at, equation in enumerate(jaxpr.eqns) for each in equation.outvars}
        results = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.outvars)
        equations = list(jaxprs.equations(jaxpr))
        multiplied = {
            str(operand.aval.dtype)
            for each in equations
            if each.primitive.name in ("dot_general", "conv_general_dilated")
            for operand in each.invars
        }
        return cls(
            sorted(results.gradients, key=lambda key: made.get(id(results.gradients[key]), -1)),
            any(each.primitive.name in jaxprs.DRAWS for each in equations),
            next((each for each in ("bfloat16", "float16") if each in multiplied), ""),
            any(
                id(each) in made and jnp.issubdtype(each.aval.dtype, jnp.floating)
                for each in results.buffers.values()
            ),
        )
