"""The selftest's cases. This is an ordinary case file: `parity run` takes it."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import parity
from parity.selftest import faults

PLANTED: dict[Any, Sequence[faults.Planted]] = {}
"""For each case function, what it can plant."""


def _planting(table: Sequence[faults.Planted], op: str, **options: Any) -> Any:
    examples = [each.arguments for each in table if each.arguments]

    def mark(function: Any) -> Any:
        PLANTED[function] = table
        return parity.case(op=op, examples=examples, **options)(function)

    return mark


@_planting((*faults.FAULTS, *faults.CORRECT), "Transformer", backend="torch")
def megatron(fault: str = "none") -> Any:
    from parity.selftest import megatron, transformer
    from parity.selftest.cuts import CUTS
    from parity.selftest.trainer import Trainer

    # Every id, so that each shard and each of its edges is met, and most of them twice.
    ids = np.random.default_rng(0).permutation(6 * (transformer.LENGTH + 1))
    ids = ids.reshape(6, -1) % transformer.VOCABULARY
    lamb, overflows = fault.startswith("lamb"), fault.startswith("skip")
    return parity.TorchModule(
        transformer.Transformer(transformer.OVERFLOWING_SCALE if overflows else 1.0),
        lambda copy, mesh: megatron.parallelize(copy, fault),
        inputs=(ids[:, :-1],),
        target=ids[:, 1:],
        loss=transformer.loss,
        optimizer=transformer.Lamb if lamb else transformer.sgd,
        step=transformer.step,
        hooks=Trainer(fault, lamb),
        split=tuple(CUTS),
        reproduces_draws=True,
        resume_world_size=3,
    )


def _family(name: str, table: Sequence[faults.Planted], op: str, **mesh: int) -> Any:
    """The case whose subject comes from the module `name`, which imports torch."""

    def case(fault: str = "none") -> Any:
        return importlib.import_module(f"parity.selftest.{name}").subject(fault)

    case.__name__ = name
    return _planting(table, op, backend="torch", mesh=mesh)(case)


accumulating = _family("accumulating", faults.ACCUMULATING, "Micro-batches", data=2)
stateful = _family("stateful", faults.STATEFUL, "Data parallel", data=2)
pipeline = _family("pipeline", faults.PIPELINE, "Pipeline", stage=2)
experts = _family("experts", faults.EXPERTS, "Experts", expert=2)
context = _family("context", faults.CONTEXT, "Context parallel", data=2, context=2)


@_planting(
    (*faults.KERAS_FAULTS, *faults.KERAS_CORRECT),
    "Keras MLP",
    engine="parity.selftest.keras_engine:ENGINE",
)
def keras_mlp(fault: str = "none") -> Any:
    """The engine reads the fault from the model's name, so the reference is always the same."""
    import keras

    layers = [
        keras.Input((8,)),
        keras.layers.BatchNormalization(momentum=0.9, name="norm"),
        keras.layers.Dense(32, activation="tanh", name="up"),
        keras.layers.Dense(8, name="down"),
    ]
    optimizer = keras.optimizers.SGD(0.25, momentum=0.9)
    return parity.KerasModel(keras.Sequential(layers, name=fault), optimizer=optimizer)
