"""Megatron-core's GPT, with tensor parallelism over all ranks, as it is written for GPUs.

Under --sequence-parallel each rank has a part of the norms' gradients. With --unsummed, the script
leaves it at that.
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

parser = argparse.ArgumentParser()
parser.add_argument("--sequence-parallel", action="store_true")
parser.add_argument("--unsummed", action="store_true")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class Norm(torch.nn.LayerNorm):
    """Without Apex, Megatron has no norm that takes sequence parallelism."""

    def __init__(self, config, hidden_size, eps=1e-5):
        super().__init__(hidden_size, eps)
        for each in self.parameters():
            each.sequence_parallel = config.sequence_parallel


torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
if "RANK" in os.environ:
    dist.init_process_group("nccl")
else:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel(dist.get_world_size())
torch.manual_seed(args.seed)
tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    sequence_parallel=args.sequence_parallel,
    tensor_model_parallel_size=dist.get_world_size(),
)
layer = gpt_layer_specs.get_gpt_layer_local_spec()
layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
spec = TransformerBlockSubmodules([layer] * config.num_layers, layer_norm=Norm)
model = GPTModel(config, spec, 64, 8, share_embeddings_and_output_weights=True).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
generator = torch.Generator().manual_seed(1)
positions = torch.arange(8, device="cuda").expand(4, 8)
mask = torch.ones(1, 1, 8, 8, device="cuda").triu(1).bool()

for _ in range(5):
    ids = torch.randint(64, (4, 9), generator=generator).cuda()
    model.zero_grad_buffer()
    model(ids[:, :-1], positions, mask, labels=ids[:, 1:]).mean().backward()
    model.finish_grad_sync() if args.unsummed else finalize_model_grads([model])
    for each in model.parameters():
        each.grad = each.main_grad
    optimizer.step()
    optimizer.zero_grad()
