"""Gathers are found wherever they stand in a compiled program."""

import pytest

from parity.frameworks.jax.hlo import collective_log

PROGRAM = """HloModule jit_f, is_scheduled=true

%wrapped (p: f32[2,6]) -> f32[4,6] {
  %p = f32[2,6]{1,0} parameter(0)
  ROOT %inner = f32[4,6]{1,0} all-gather(%p), dimensions={0}
}

ENTRY %main (w: f32[2,6], x: f32[2,6]) -> f32[4,6] {
  %w = f32[2,6]{1,0} parameter(0), metadata={op_name="w"}
  %x = f32[2,6]{1,0} parameter(1), metadata={op_name="x"}
LINES
}
"""
PAIRS = {
    "of its own": """
  %start = (f32[2,6]{1,0}, f32[4,6]{1,0}, u32[]) all-gather-start(%ARG), dimensions={0}
  ROOT %done = f32[4,6]{1,0} all-gather-done(%start)""",
    "around a call": """
  %start = ((f32[2,6]{1,0}), f32[4,6]{1,0}, u32[]) async-start(%ARG), calls=%wrapped
  %update = ((f32[2,6]{1,0}), f32[4,6]{1,0}, u32[]) async-update(%start)
  ROOT %done = f32[4,6]{1,0} async-done(%update)""",
}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(("argument", "gathered"), [("w", {"kernel"}), ("x", set())])
def test_a_gather_in_an_asynchronous_pair(pair, argument, gathered):
    """The CPU compiler makes none, so these are written out."""
    text = PROGRAM.replace("LINES", PAIRS[pair].replace("ARG", argument))
    assert collective_log(text, {"w": ("kernel", 24)}).gathered == gathered


@pytest.mark.on_backends("jax")
def test_a_gather_in_a_branch_or_a_scan():
    import jax
    import numpy as np
    from jax import P

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("model",))

    def whole(w, x):
        return x @ jax.lax.all_gather(w, "model", axis=1, tiled=True)

    def in_shards(w, x):
        return jax.lax.all_gather(x @ w, "model", axis=1, tiled=True)

    def in_a_branch(layer):
        return lambda w, x: jax.lax.cond(x.sum() > 0, layer, lambda w, x: x, w[0], x)

    def in_a_scan(layer):
        return lambda w, x: jax.lax.scan(lambda x, each: (layer(each, x), None), x, w)[0]

    for place, layers in [(in_a_branch, 1), (in_a_scan, 3)]:
        w, x = np.ones((layers, 4, 4), "float32"), np.ones((16, 4), "float32")
        specs = P(None, None, "model"), P()
        given = jax.device_put((w, x), tuple(jax.NamedSharding(mesh, each) for each in specs))
        for layer, gathered in [(whole, {"kernel"}), (in_shards, set())]:
            f = jax.shard_map(
                place(layer), mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False
            )
            text = jax.jit(f).lower(*given).compile().as_text()
            assert (" conditional(" if place is in_a_branch else " while(") in text
            log = collective_log(text, {"w": ("kernel", w.size)})
            assert (log.gathered, log.counts) == (gathered, {"all-gather": 1})
