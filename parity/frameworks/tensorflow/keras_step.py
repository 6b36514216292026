"""The pass of a Keras model that is defined by its `train_step`, on TensorFlow."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

from parity.frameworks.keras import optimizers, train_step
from parity.frameworks.keras.backends import Pass
from parity.frameworks.tensorflow import with_keras


class StepGradients(with_keras.Gradients):
    def __call__(self, batch: Mapping[str, Any]) -> Pass:
        train_step.reset_metrics(self.model)
        return super().__call__(batch)

    def _run(self, batch: Mapping[str, Any]) -> Any:
        model, inputs = self.model, {name: batch[name] for name in self.nest.floats}
        with (
            self._capturing(batch) as layers,
            optimizers.withheld(self.capture.model, tf.convert_to_tensor) as updates,
            _asking_tapes(inputs, layers if self.cotangents else {}) as found,
        ):
            logs = model.train_step(train_step.packed(self.nest.unpack(batch)))
        self._order = list(layers)
        weights = optimizers.gradients_in(updates, model.trainable_variables)
        of_inputs = {name: found.get(name) for name in inputs}
        cotangents = {key: found[key] for key in layers if key in found}
        return train_step.loss_in(logs), (), layers, (weights, of_inputs, cotangents)


@contextlib.contextmanager
def _asking_tapes(inputs: Mapping[Any, Any], layers: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    """A tape that is asked for variables' gradients gives those of these tensors too."""
    found: dict[Any, Any] = {}
    enter, gradient = tf.GradientTape.__enter__, tf.GradientTape.gradient

    @tf.autograph.experimental.do_not_convert
    def watching(tape: tf.GradientTape) -> tf.GradientTape:
        enter(tape).watch(list(inputs.values()))
        return tape

    @tf.autograph.experimental.do_not_convert
    def with_ours(tape: tf.GradientTape, target: Any, sources: Any, *args: Any, **kw: Any) -> Any:
        if not all(isinstance(x, keras.Variable | tf.Variable) for x in tf.nest.flatten(sources)):
            return gradient(tape, target, sources, *args, **kw)  # as for a gradient penalty
        ours = {key: each for key, each in {**inputs, **layers}.items() if each.dtype.is_floating}
        theirs, extra = gradient(tape, target, (sources, list(ours.values())), *args, **kw)
        for key, each in zip(ours, extra, strict=True):
            if each is not None:
                found.setdefault(key, tf.convert_to_tensor(each))
        return theirs

    with patch.multiple(tf.GradientTape, __enter__=watching, gradient=with_ours):
        yield found
