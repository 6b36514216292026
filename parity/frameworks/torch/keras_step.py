"""The pass of a Keras model that is defined by its `train_step`, on torch."""

from collections.abc import Mapping
from typing import Any

import keras
import torch

from parity.core.keys import Key
from parity.frameworks.keras import optimizers, train_step
from parity.frameworks.keras.backends import ROUNDING_SEED, Pass
from parity.frameworks.torch import rounding, with_keras


class StepGradients(with_keras.Gradients):
    def __call__(self, batch: Mapping[str, Any]) -> Pass:
        model = self.model
        inputs = {name: batch[name].detach().requires_grad_() for name in self.nest.floats}
        copies: dict[Key, Any] = {}
        cotangents: dict[Key, Any] = {}

        def tap(key: Key, output: Any) -> Any:
            if ROUNDING_SEED in batch:
                output = rounding.in_a_graph(output, batch[ROUNDING_SEED])
            copies[key] = output.detach().clone()
            if self.cotangents and output.requires_grad:
                output.register_hook(lambda gradient: cotangents.update({key: gradient.clone()}))
            return output

        train_step.reset_metrics(model)
        # A copy of each gradient, since the step's next backward pass may add to it in place.
        with (
            self.capture.outputs(tap=None if self._logging else tap),
            optimizers.withheld(self.capture.model, torch.clone) as updates,
        ):
            logs = model.train_step(train_step.packed(self.nest.unpack({**batch, **inputs})))
        for variable in model.trainable_variables:
            variable.value.grad = None
        return Pass(
            keras.ops.convert_to_tensor(train_step.loss_in(logs)),
            (),
            copies,
            optimizers.gradients_in(updates, model.trainable_variables),
            {name: each.grad for name, each in inputs.items()},
            cotangents,
        )
