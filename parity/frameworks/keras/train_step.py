"""What goes into a model's own `train_step`, and what comes out."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import keras

from parity.core.errors import CaseError
from parity.frameworks.keras import private

Data = tuple[Any, Any, Any]
"""Inputs, targets and sample weights."""


def overrides(model: keras.Model, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def packed(data: Data) -> Any:
    """As `fit` gives it to the step."""
    return keras.utils.pack_x_y_sample_weight(*data)


def fit_once(model: keras.Model, data: Data) -> dict[str, float]:
    """The logs of one step. `train_on_batch` would give it a triple, whatever is None in that."""
    x, y, sample_weight = data
    reset_metrics(model)
    rows = len(keras.tree.flatten(x)[0])
    logs = model.fit(x, y, batch_size=rows, sample_weight=sample_weight, shuffle=False, verbose=0)
    return {name: values[-1] for name, values in logs.history.items()}


def reset_metrics(model: keras.Model) -> None:
    """Also those that `model.metrics` leaves out, or a step's logs would show the earlier steps."""
    for metric in private.all_metrics(model):
        metric.reset_state()


def loss_in(logs: Mapping[str, Any] | None) -> Any:
    """The sum of the entries with "loss" in their names, or of all if there is no such name."""
    if not logs:
        raise CaseError("the model's train_step returns no logs: return its loss, in a dict")
    names = sorted(name for name in logs if "loss" in name.lower()) or sorted(logs)
    return functools.reduce(operator.add, (logs[name] for name in names))
