"""`torch.distributed.pipelining`, alone and with two more axes. Each has a wrong twin.

parity run examples/torch_pipeline.py
"""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import gelu, mse_loss

import parity

SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}
DEPTH = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(gelu(self.up(x)))


def own_blocks(mesh):
    count = DEPTH // mesh["stage"].size()
    return range(count * mesh["stage"].get_local_rank(), DEPTH)[:count]


def one_stage(copy, mesh):
    return nn.Sequential(*(copy[number] for number in own_blocks(mesh)))


def rename(name, mesh):
    """Each stage numbers its blocks from 0."""
    number, dot, rest = name.partition(".")
    return f"{own_blocks(mesh)[int(number)]}{dot}{rest}"


def pipelined(parallelize, schedule, scale_gradients=True):
    def train_step(module, optimizer, inputs, target, mesh, accumulate):
        axis, losses = mesh["stage"], []
        if not hasattr(module, "schedule"):
            place = axis.get_local_rank(), axis.size(), torch.device("cpu")
            stage = PipelineStage(module, *place, group=axis.get_group())
            module.schedule = schedule(stage, accumulate, mse_loss, scale_grads=scale_gradients)
        first = inputs if axis.get_local_rank() == 0 else ()
        module.schedule.step(*first, target=target, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean() if losses else None

    return parity.TorchModule(
        nn.Sequential(*(Block() for _ in range(DEPTH))),
        parallelize,
        inputs=(torch.randn(8, 16),),
        accumulate=2,
        hooks={"train_step": train_step, "rename": rename},
    )


@parity.case(backend="torch", mesh={"stage": 2}, examples=[{"schedule": "1f1b"}, {"wrong": True}])
def pipeline(schedule="gpipe", wrong=False):
    """The twin reports the mean of the micro-batches' losses, and differentiates their sum."""
    return pipelined(one_stage, SCHEDULES[schedule], scale_gradients=not wrong)


@parity.case(backend="torch", mesh={"stage": 2, "data": 2, "model": 2}, examples=[{"wrong": True}])
def three_axes(wrong=False):
    """In the twin, the last block's gradients are summed over the data axis and not averaged."""

    def parallelize(copy, mesh):
        stage = one_stage(copy, mesh)
        for number, block in zip(own_blocks(mesh), stage, strict=True):
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            fully_shard(parallelize_module(block, mesh["model"], plan), mesh=mesh["data"])
            block.set_force_sum_reduction_for_comms(True)
            block.set_gradient_divide_factor(1 if wrong and number == 3 else mesh["data"].size())
        return fully_shard(stage, mesh=mesh["data"])

    return pipelined(parallelize, Schedule1F1B)
