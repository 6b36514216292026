"""The pass of a Keras model that is defined by its `train_step`, on jax."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import jax
import jax.extend

from parity.core.keys import Key
from parity.frameworks.jax import with_keras
from parity.frameworks.keras import optimizers, train_step
from parity.frameworks.keras.backends import Pass
from parity.frameworks.keras.capture import LayerOutputs, Tap, wrapped_calls


class StepGradients(with_keras.Gradients):
    """The weights' gradients are the step's own. The others are those of the loss in its logs."""

    def __call__(self, batch: Mapping[str, Any]) -> Pass:
        train_step.reset_metrics(self.model)
        return super().__call__(batch)

    def _run(self, trainable: Any, others: Any, metrics: Any, slots: Any, batch: Any) -> Any:
        found, (_, inputs, taps) = super()._run(trainable, others, metrics, slots, batch)
        loss, applied, layers = found
        return (loss, (), layers), (applied, inputs, taps)

    def _forward(self, state: with_keras.State, data: train_step.Data, tap: Tap) -> Any:
        """In the place of the outputs, it returns the gradients that the step applies."""
        trainable, others, metrics, slots = state
        outputs = LayerOutputs(jax.extend.core.get_opaque_trace_state, tap)
        with (
            wrapped_calls(self.capture.layers, outputs.record),
            optimizers.withheld(self.capture.model) as updates,
            _carried_out_of_grad(outputs),
        ):
            state = trainable, others, slots, metrics
            logs, _ = self.model.train_step(state, train_step.packed(data))
        loss = train_step.loss_in(logs)
        applied = optimizers.gradients_in(updates, self.model.trainable_variables)
        return loss, (loss, applied, outputs.found)


def _carried_out_of_grad(outputs: LayerOutputs) -> AbstractContextManager[Any]:
    """Layers run inside the step's `jax.grad`, which a tensor can leave only as a result."""
    real = jax.value_and_grad

    def value_and_grad(fun: Any, argnums: Any = 0, has_aux: bool = False, **options: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            if not outputs.in_scope():  # as in a loop's body
                return real(fun, argnums, has_aux, **options)(*args, **kwargs)
            keys: list[Key] = []

            def with_outputs(*args: Any, **kwargs: Any) -> Any:
                with outputs.nested() as found:
                    result = fun(*args, **kwargs)
                keys.extend(found)
                value, aux = result if has_aux else (result, None)
                return value, (aux, list(found.values()))

            both = real(with_outputs, argnums, True, **options)
            (value, (aux, tensors)), gradients = both(*args, **kwargs)
            outputs.found.update(zip(keys, tensors, strict=True))
            return ((value, aux) if has_aux else value), gradients

        return run

    def grad(fun: Any, argnums: Any = 0, has_aux: bool = False, **options: Any) -> Callable:
        def run(*args: Any, **kwargs: Any) -> Any:
            value, gradients = value_and_grad(fun, argnums, has_aux, **options)(*args, **kwargs)
            return (gradients, value[1]) if has_aux else gradients

        return run

    return patch.multiple(jax, value_and_grad=value_and_grad, grad=grad)
