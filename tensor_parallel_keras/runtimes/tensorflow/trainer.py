"""What Keras' TensorFlow trainer needs changed to train on the mesh."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tensor_parallel_keras.runtimes.tensorflow import dispatch, private
from tensor_parallel_keras.runtimes.tensorflow.mesh import whole


class Trainer(private.StepMaker):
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

    def wrap_steps(self, run: Callable[..., Any]) -> Callable[..., Any]:
        # Given a dataset's own iterator, Keras would put `steps_per_execution` steps in a graph
        # loop, and a loop runs outside DTensor.
        def run_steps(iterator: Iterator[Any]) -> Any:
            batches = list(itertools.islice(iterator, self.steps_per_execution))
            if not batches:
                raise StopIteration
            with dispatch.scope():
                return run(batches)

        return run_steps


def _ordinary(tensor: Any) -> Any:
    with private.stop_recording():
        copy = whole(tensor)
    if copy is not tensor:
        private.record_copy(tensor, copy)
    return copy
