"""A candidate that steps in micro-batches, through Keras' `gradient_accumulation_steps`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import keras
import numpy as np

from parity.core.arrays import widened
from parity.core.errors import CaseError, Skip
from parity.core.keys import Key
from parity.core.pieces import Joined, Value, join
from parity.core.sides import Batch, Candidate
from parity.frameworks.keras import private

_ITERATION = Key.of_variable("optimizer/iteration", "optimizer", "slot")


def micro_batches(batch: Batch, count: int) -> list[Batch]:
    parts = {name: np.split(each, count) for name, each in batch.items()}
    return [{name: each[index] for name, each in parts.items()} for index in range(count)]


def refuse_uneven(batch: Batch, count: int, replicas: int) -> None:
    rows = {name: len(each) if each.ndim else 0 for name, each in batch.items()}
    size = next(iter(rows.values()))
    if len(set(rows.values())) > 1 or not size:
        raise CaseError(f"--accumulate cuts the first axis of every array, and theirs are {rows}")
    if size % (count * replicas):
        each = f" on each of {replicas} replicas" * (replicas > 1)
        raise CaseError(f"a batch of {size} does not make {count} equal micro-batches{each}")


def refuse_other_step(model: keras.Model, count: int) -> None:
    """Keras does some of a step's work after every micro-batch, and means to."""
    optimizer = model.optimizer
    if getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps:
        reason = "the optimizer has gradient_accumulation_steps of its own"
    elif isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        reason = "Keras' loss scaling checks and counts each micro-batch as a step"
    elif isinstance(optimizer, keras.optimizers.MultiOptimizer):
        reason = "a MultiOptimizer takes no gradient_accumulation_steps"
    elif optimizer.use_ema:
        reason = "Keras moves the average of use_ema after every micro-batch"
    elif private.has_schedule(optimizer):
        reason = "Keras advances the learning rate's schedule with every micro-batch"
    elif type(model).train_step is not keras.Model.train_step:
        reason = f"all of {type(model).__name__}'s own train_step would run for every micro-batch"
    elif held := [each.path for each in model.trainable_weights if each.constraint is not None]:
        reason = f"Keras applies the constraint of {held[0]} after every micro-batch"
    else:
        return
    raise not_one_pass(count, reason)


def not_one_pass(count: int, reason: str) -> Skip:
    return Skip(f"{count} micro-batches need not give what one pass does: {reason}")


class Accumulating:
    """Stands in front of a candidate whose optimizer accumulates over `count` calls."""

    def __init__(self, candidate: Candidate, count: int) -> None:
        self._candidate, self._count = candidate, count

    def __getattr__(self, name: str) -> object:
        return getattr(self._candidate, name)

    def step(self, batch: Batch) -> Mapping[Key, Value]:
        reported = [self._candidate.step(each) for each in micro_batches(batch, self._count)]
        return {key: _mean([join(each[key]) for each in reported]) for key in reported[0]}

    def state(self) -> Mapping[Key, Value]:
        """As an optimizer without accumulators has it. One that is not back at zero stays in."""
        state = {
            key: value
            for key, value in self._candidate.state().items()
            if key.part != "gradient_accumulator" or any(map(np.any, join(value).copies))
        }
        if _ITERATION in state:
            counted = join(state[_ITERATION])
            state[_ITERATION] = counted.mapped(lambda calls: np.asarray(calls // self._count))
        return state


def _mean(losses: Sequence[Joined]) -> Joined:
    """Of each replica's losses. Replicas that agree share one copy."""
    if broken := [each for each in losses if each.first is None]:
        return broken[0]
    most = max(losses, key=lambda each: len(each.copies))
    copies = [
        np.mean([widened(each.copies[min(copy, len(each.copies) - 1)]) for each in losses], axis=0)
        for copy in range(len(most.copies))
    ]
    return replace(most, copies=tuple(np.asarray(each, most.copies[0].dtype) for each in copies))
