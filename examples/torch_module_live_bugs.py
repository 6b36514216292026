"""Two silent bugs of torch 2.13's DTensor, each beside a control that passes.

parity run examples/torch_module_live_bugs.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

import parity


def classifier(loss, target):
    """4×8 logits that are split by class, with the loss and its backward under `loss_parallel`."""

    def sharded_loss(output, target, mesh):
        with loss_parallel():
            return loss(output, distribute_tensor(target, mesh, [Replicate()]))

    def backward(loss):
        with loss_parallel():
            loss.backward()

    return parity.TorchModule(
        nn.Linear(6, 8),
        lambda copy, mesh: parallelize_module(copy, mesh, ColwiseParallel(use_local_output=False)),
        inputs=(torch.randn(4, 6),),
        loss=loss,
        target=target,
        hooks={"loss": sharded_loss, "backward": backward},
    )


@parity.case(op="loss_parallel", backend="torch")
def weighted_log_softmax():
    """Fails (pytorch/pytorch#190746): the loss is exact, and the gradient is wrong."""
    return classifier(lambda logits, by: (logits.log_softmax(-1) * by).sum(), torch.randn(4, 8))


@parity.case(op="loss_parallel", backend="torch")
def cross_entropy():
    return classifier(F.cross_entropy, torch.tensor([0, 3, 4, 7]))


def convolution(forward):
    """An 8×4×3×3 kernel and its bias, split by output channel, on a replicated input."""

    def parallelize(copy, mesh):
        copy.weight = nn.Parameter(distribute_tensor(copy.weight, mesh, [Shard(0)]))
        copy.bias = nn.Parameter(distribute_tensor(copy.bias, mesh, [Shard(0)]))
        copy.forward = lambda x: forward(x, copy.weight, copy.bias, mesh)
        return copy

    # Whole numbers, as pixels are, so that the input has no gradient for the ranks to sum.
    images = torch.randint(-2, 3, (2, 4, 6, 6)).float()
    return parity.TorchModule(nn.Conv2d(4, 8, 3), parallelize, inputs=(images,))


@parity.case(op="conv2d", backend="torch")
def conv2d_of_dtensors():
    """Fails (pytorch/pytorch#186129): each rank's 4 channels are taken for all 8."""

    def forward(x, weight, bias, mesh):
        return F.conv2d(DTensor.from_local(x, mesh, [Replicate()]), weight, bias).full_tensor()

    return convolution(forward)


@parity.case(op="conv2d", backend="torch")
def conv2d_of_local_shards():
    def forward(x, weight, bias, mesh):
        channels = F.conv2d(x, weight.to_local(), bias.to_local())
        return DTensor.from_local(channels, mesh, [Shard(1)]).full_tensor()

    return convolution(forward)
