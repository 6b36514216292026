"""The outputs of the Flax layers that a loss calls, read as a script's are."""

from collections import Counter
from collections.abc import Callable

import jax

from parity.core.keys import Key
from parity.frameworks.jax import layers, taps_private
from parity.frameworks.jax.trees import Values

_marking = jax.make_user_context(False)
"""It keeps what is traced here apart from the other traces in jax's caches."""


def outputs_of(function: Callable[[], object]) -> Values:
    """In the order of the run. It is called while jax traces."""
    with _marking(True), layers.marking():
        closed = jax.make_jaxpr(function)()
    found = taps_private.tapped(closed.jaxpr)
    # Under `shard_map`, nothing says where a device's output lies in the whole.
    taps = [t for t in found.taps if t.mark.kind == layers.OUTPUT and None not in t.position]
    if not taps:
        return {}
    added = jax.core.eval_jaxpr(found.jaxpr, closed.consts)[len(closed.out_avals) :]
    outputs, calls = {}, Counter[str]()
    for tap in taps:
        calls[layer := tap.mark.layer or "model"] += 1
        for name, at in zip(tap.mark.names, tap.outputs, strict=True):
            outputs[Key.of_layer(layer, calls[layer], name and f":{name}")] = added[at][
                tap.position
            ]
    return outputs
