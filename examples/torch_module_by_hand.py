"""An MLP that is sharded by hand, with plain tensors and `torch.distributed`.

    parity run examples/torch_module_by_hand.py

The second case forgets the sum in the backward pass, and fails at the input's gradient.
"""

import torch
import torch.distributed as dist
from torch import nn

import parity

AXES = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 50)
        self.down = nn.Linear(50, 16, bias=False)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def summed(tensor):
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor)
    return tensor


class ShardedMLP(MLP):
    def __init__(self, whole, mesh, sum_backward):
        nn.Module.__init__(self)
        self.up, self.down, self.sum_backward = whole.up, whole.down, sum_backward
        for name, axis in AXES.items():
            weight = self.get_parameter(name)
            weight.data = weight.tensor_split(mesh.size(), axis)[mesh.get_local_rank()].clone()

    def forward(self, x):
        if self.sum_backward:
            x.register_hook(summed)
        partial = super().forward(x)
        return summed(partial) + (partial - partial.detach())  # the sum, with partial's gradient


@parity.case(backend="torch", examples=[{"sum_backward": False}])
def by_hand(sum_backward=True):
    return parity.TorchModule(
        MLP(),
        lambda copy, mesh: ShardedMLP(copy, mesh, sum_backward),
        inputs=(torch.randn(8, 16),),
        hooks={"gather": lambda name, shards: torch.cat(shards, AXES[name])},
    )
