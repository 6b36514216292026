"""Megatron-core's GPT, with tensor parallelism over all ranks, on CPUs.

Under --sequence-parallel each rank has a part of the norms' gradients. With --unsummed, the script
leaves it at that.
"""

import argparse
import contextlib
import os
import types

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import torch.distributed as dist

torch.cuda.current_device = lambda: "cpu"  # Megatron takes CUDA for granted

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models import backends  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.transformer import TransformerConfig, transformer_block  # noqa: E402

parser = argparse.ArgumentParser()
parser.add_argument("--sequence-parallel", action="store_true")
parser.add_argument("--unsummed", action="store_true")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class Norm(torch.nn.LayerNorm):
    """Megatron's stand-in for Apex's norm refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps=1e-5):
        super().__init__(hidden_size, eps)
        for each in self.parameters():
            each.sequence_parallel = config.sequence_parallel


backends.LNImpl = transformer_block.LayerNormImpl = Norm
tensor_parallel.get_cuda_rng_tracker = lambda: types.SimpleNamespace(fork=contextlib.nullcontext)

if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel(dist.get_world_size())
torch.manual_seed(args.seed)
config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    use_cpu_initialization=True,
    tensor_model_parallel_size=dist.get_world_size(),
    sequence_parallel=args.sequence_parallel,
)
spec = gpt_layer_specs.get_gpt_layer_local_spec()
model = GPTModel(config, spec, 64, 8, share_embeddings_and_output_weights=True)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
generator = torch.Generator().manual_seed(1)
positions, mask = torch.arange(8).expand(4, 8), torch.ones(1, 1, 8, 8).triu(1).bool()

for _ in range(5):
    ids = torch.randint(64, (4, 9), generator=generator)
    model(ids[:, :-1], positions, mask, labels=ids[:, 1:]).mean().backward()
    for each in model.parameters():
        if getattr(each, "sequence_parallel", False) and not args.unsummed:
            dist.all_reduce(each.grad)
    optimizer.step()
    optimizer.zero_grad()
