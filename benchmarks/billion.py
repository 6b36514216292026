"""A Llama of over a billion parameters, judged in full on 2 ranks.

    python benchmarks/billion.py [BLOCKS]

It has the widths of the 7B model, five of its blocks, a small vocabulary and random weights. It
needs `transformers`, and room in TMPDIR: see docs/performance.md.
"""

import functools
import math
import sys

from usage import Usage

import parity


def llama(blocks):
    import torch
    from torch.distributed.tensor.parallel import ColwiseParallel as Column
    from torch.distributed.tensor.parallel import RowwiseParallel as Row
    from torch.distributed.tensor.parallel import parallelize_module
    from transformers import LlamaConfig, LlamaModel

    def parallelize(copy, mesh):
        plan = {
            "layers.*.self_attn.[qkv]_proj": Column(),
            "layers.*.self_attn.o_proj": Row(),
            "layers.*.mlp.gate_proj": Column(),
            "layers.*.mlp.up_proj": Column(),
            "layers.*.mlp.down_proj": Row(),
        }
        return parallelize_module(copy, mesh, plan)

    model = LlamaModel(LlamaConfig(num_hidden_layers=blocks, vocab_size=1024))
    ids = torch.randint(1024, (2, 8))
    return parity.TorchModule(model, parallelize, inputs={"input_ids": ids, "use_cache": False})


def main(blocks=5):
    with Usage() as usage:
        result = parity.check(functools.partial(llama, int(blocks)), backend="torch", world_size=2)
    print(result)
    print(f"{sum(math.prod(each.shape) for each in result.plan):,} parameters: {usage}")
    raise SystemExit(result.status != "pass")


if __name__ == "__main__":
    main(*sys.argv[1:])
