"""The selftest's cases. This is an ordinary case file: `parity run` takes it."""

from typing import Any

import numpy as np

import parity
from parity.selftest.faults import CORRECT, FAULTS


@parity.case(
    op="Transformer",
    backend="torch",
    examples=[{"fault": each.name} for each in (*FAULTS, *CORRECT) if each.name != "none"],
)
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
