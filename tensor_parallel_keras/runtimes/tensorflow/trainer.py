"""What Keras' TensorFlow trainer needs changed to train on the mesh."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tensor_parallel_keras.plan import Plan
from tensor_parallel_keras.runtimes.tensorflow import dispatch, private
from tensor_parallel_keras.runtimes.tensorflow.mesh import whole


class Trainer(private.StepMaker):
    _plan: Plan
    predict_function: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with dispatch.scope():
            outputs = super().__call__(*args, **kwargs)
        return keras.tree.map_structure(_ordinary, outputs)

    @property
    def jit_compile(self) -> bool:
        return False

    @jit_compile.setter
    def jit_compile(self, value: bool) -> None:
        if value:
            raise ValueError(
                "On TensorFlow a tensor-parallel model runs on DTensor, which XLA cannot compile."
                " Leave out `jit_compile=True`: each step is still traced into graphs."
            )

    def wrap_steps(self, make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        run = _for_each_shape(make) if self._plan.exact else make()

        # Given a dataset's own iterator, Keras would put `steps_per_execution` steps in a graph
        # loop, and a loop runs outside DTensor.
        def run_steps(iterator: Iterator[Any]) -> Any:
            batches = list(itertools.islice(iterator, self.steps_per_execution))
            if not batches:
                raise StopIteration
            with dispatch.scope():
                return run(batches)

        return run_steps

    def make_predict_function(self, force: bool = False) -> None:
        keras_own, before = super().make_predict_function, self.predict_function
        keras_own(force)
        if not self._plan.exact or self.predict_function is before:
            return

        def make() -> Callable[..., Any]:
            keras_own(force=True)
            made, self.predict_function = self.predict_function, ours
            return made

        self.predict_function = ours = _for_each_shape(make)


def _for_each_shape(make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Keras would trace a second shape with unknown sizes, and an exact plan must know them."""
    functions: dict[str, Callable[..., Any]] = {}

    def run(batches: Any) -> Any:
        shapes = str([getattr(each, "shape", None) for each in keras.tree.flatten(batches)])
        if shapes not in functions:
            functions[shapes] = make()
        return functions[shapes](batches)

    return run


def _ordinary(tensor: Any) -> Any:
    with private.stop_recording():
        copy = whole(tensor)
    if copy is not tensor:
        private.record_copy(tensor, copy)
    return copy
