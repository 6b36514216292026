"""Keras' own jax trainer, told to keep every variable where it is."""

from typing import Any

import jax
import keras

from tensor_parallel_keras.runtimes.jax import private


class Trainer(keras.Model):
    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        # Keras skips the outermost layer's casts here, and the outermost must be the model.
        return self.sharded_model.stateless_call(*args, **kwargs)

    def train_step(self, state: Any, data: Any) -> Any:
        logs, state = super().train_step(state, data)
        groups = (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )
        return logs, tuple(map(_as_stored, state, groups))

    def make_train_function(self, force: bool = False) -> None:
        for variable in (*self.optimizer.variables, *self.metrics_variables):
            self.runtime.adopt(variable)
        super().make_train_function(force)


def _as_stored(values: list[Any], variables: list[keras.Variable]) -> list[Any]:
    """Left to choose, XLA returns some in other shardings, and the next step compiles again."""
    return [
        jax.lax.with_sharding_constraint(value, private.layout_of(variable))
        for value, variable in zip(values, variables, strict=True)
    ]
