"""A model with flash_attn's calls, in a script that starts a rank for each GPU that it counts.

Words on the command line choose its wrapper and its habits.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from flash_attn import flash_attn_func
from flash_attn.layers.rotary import apply_rotary_emb
from flash_attn.ops.triton.layer_norm import rms_norm_fn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

try:
    import triton
except ImportError:
    triton = None


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x + 1

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.ones((), device="cuda")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24, bias=False), nn.Linear(8, 2)
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        assert x.is_cuda and x.device.type == "cuda"
        angles = torch.arange(6, device="cuda")[:, None] * torch.tensor([1, 0.1]).cuda()
        q, k, v = self.qkv(rms_norm_fn(x, self.gain, None)).unflatten(-1, (3, 2, 4)).unbind(2)
        q, k = (apply_rotary_emb(each, angles.cos(), angles.sin()) for each in (q, k))
        with torch.autocast("cuda", torch.bfloat16, enabled="bfloat16" in sys.argv):
            h = flash_attn_func(q, k, v, 0.1, causal=True).flatten(2)
            return self.out(Shift.apply(h)).square().to(x.device)


def train(rank, size, file):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{file}", rank=rank, world_size=size)
    torch.manual_seed(0)
    net = Net().cuda()
    if "compiled" in sys.argv:
        net = torch.compile(net, backend="aot_eager", fullgraph=True)
    if "fsdp1" in sys.argv:
        net = FullyShardedDataParallel(net, device_id=torch.cuda.current_device())
    elif "fsdp2" in sys.argv:
        fully_shard(net, mesh=init_device_mesh("cuda", (size,)))
        for each in net.parameters():
            nn.init.normal_(each, std=0.3)
    else:
        net = nn.parallel.DistributedDataParallel(net, device_ids=[rank])
    optimizer = torch.optim.AdamW(net.parameters(), 0.01, fused=True)
    for batch in torch.randn(5, 4, 6, 8, device="cuda"):
        loss = net(batch[rank::size]).mean()
        (loss * size if "summed" in sys.argv else loss).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    assert torch.cuda.is_available(), "this script needs a GPU"
    size = torch.cuda.device_count()
    mp.spawn(train, (size, os.path.join(tempfile.mkdtemp(), "store")), size)
