"""Record a hand-sharded training script and its one-process reference, then compare them.

python examples/record_torch.py reference.safetensors
torchrun --standalone --nproc-per-node 2 examples/record_torch.py sharded.safetensors
parity compare reference.safetensors sharded.safetensors
"""

import sys

import torch
import torch.distributed as dist

import parity


def train(trace, rank=0, world_size=1):
    torch.manual_seed(0)
    x, target = trace.nudge([torch.randn(8, 16), torch.randn(8, 16)])
    up, down = trace.nudge([torch.randn(16, 24) / 4, torch.randn(24, 16) / 4])
    up = up.chunk(world_size, dim=1)[rank].clone().requires_grad_()
    down = down.chunk(world_size, dim=0)[rank].clone().requires_grad_()
    optimizer = torch.optim.SGD([up, down], lr=0.1)

    for step in (1, 2):
        optimizer.zero_grad()
        y = torch.tanh(x @ up) @ down
        if world_size > 1:
            dist.all_reduce(y.data)  # the backward pass of this sum is the identity
        loss = torch.nn.functional.mse_loss(y, target)
        loss.backward()
        optimizer.step()
        trace.add("y", y, check="forward", step=step)
        trace.add("loss", loss, check="loss", step=step)
        trace.add("down", down.grad, check="gradient", step=step, axis=0)
        trace.add("up", up.grad, check="gradient", step=step, axis=1)


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        with parity.record(sys.argv[1]) as trace:
            train(trace, dist.get_rank(), dist.get_world_size())
        dist.destroy_process_group()
    else:
        with parity.record(sys.argv[1]) as trace:
            for _ in trace.runs():  # once as it is, then nudged: that is the calibration
                train(trace)
