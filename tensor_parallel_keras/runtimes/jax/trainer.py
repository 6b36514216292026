"""Keras' own jax trainer, told to keep every variable where it is."""

from collections.abc import Callable
from typing import Any

import jax
import keras

from tensor_parallel_keras.runtimes.jax import private
from tensor_parallel_keras.runtimes.jax.runtime import Runtime


class Trainer(keras.Model):
    runtime: Runtime

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.runtime.readable(super().__call__(*args, **kwargs))

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        args = (*args[:2], *map(self.runtime.by_rows, args[2:3]), *args[3:])
        # Keras skips the outermost layer's casts here, and the outermost must be the model.
        return self.sharded_model.stateless_call(*args, **kwargs)

    def compute_loss_and_updates(self, *args: Any, **kwargs: Any) -> Any:
        run = self._own("compute_loss_and_updates") or super().compute_loss_and_updates
        return run(*args, **kwargs)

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
        self._make("train_function", super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> None:
        self._make("test_function", super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> None:
        self._make("predict_function", super().make_predict_function, force)

    def _make(self, name: str, make: Callable[[bool], None], force: bool) -> None:
        """Keras calls this before each run, once the optimizer and the metrics are built."""
        optimizer = getattr(self, "optimizer", None)
        for variable in (*self.metrics_variables, *getattr(optimizer, "variables", ())):
            self.runtime.adopt(variable)
        before = getattr(self, name)
        make(force)
        if (run := getattr(self, name)) is not before and self.runtime.spans_processes:

            def run_on_one_batch(state: Any, batches: Any) -> Any:
                outputs, state = run(state, map(self._agreed, batches))
                return self.runtime.readable(outputs), state

            setattr(self, name, run_on_one_batch)

    def _agreed(self, batch: Any) -> Any:
        """The first process's batch: each shuffles in its own way."""
        if isinstance(batch, list):  # Keras marks the last few batches by the list's class
            return type(batch)(map(self._agreed, batch))
        return jax.tree.map(self.runtime.put, batch)


def _as_stored(values: list[Any], variables: list[keras.Variable]) -> list[Any]:
    """Left to choose, XLA returns some in other shardings, and the next step compiles again."""
    layouts = map(private.layout_of, variables)
    return [
        value if layout is None else jax.lax.with_sharding_constraint(value, layout)
        for value, layout in zip(values, layouts, strict=True)
    ]
