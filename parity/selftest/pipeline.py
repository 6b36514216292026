"""Masked blocks in a pipeline of stages. Right unless `fault` names a branch."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import mse_loss

import parity
from parity.selftest.collectives import own_numbers, whole_name

WIDTH, DEPTH, MICRO_BATCHES = 8, 4, 2
_rename = partial(whole_name, DEPTH)


class _Halves(torch.autograd.Function):
    """One operation with two outputs of one shape."""

    @staticmethod
    def forward(context: Any, x: Tensor, merges: bool) -> tuple[Tensor, Tensor]:
        context.merges = merges
        return x[..., :WIDTH].clone(), x[..., WIDTH:].clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        first, second = gradients
        parts = [first + second, torch.zeros_like(second)] if context.merges else [first, second]
        return torch.cat(parts, -1), None


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.merges = nn.Linear(WIDTH, 2 * WIDTH), False

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        value, gate = _Halves.apply(self.up(x), self.merges)
        return x + (value * gate.sigmoid() * mask[..., None]).mean(1, keepdim=True)


class Stack(nn.Module):
    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.kept_mask: Tensor | None = None

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, mask if self.kept_mask is None else self.kept_mask)
        return x


def subject(fault: str) -> parity.TorchModule:
    hooks: dict[str, Any] = {"train_step": partial(_train_step, fault), "rename": _rename}
    if fault in ("own_checkpoint", "layer_names_collide"):
        hooks |= {"save": partial(_save, fault), "load": partial(_load, fault)}
    return parity.TorchModule(
        Stack([Block() for _ in range(DEPTH)]),
        partial(_own_stage, fault),
        inputs=(torch.randn(4, 6, WIDTH), torch.arange(6) < torch.tensor([[2], [5], [6], [3]])),
        hooks=hooks,
        resume_mesh={"stage": 2},
    )


def _own_stage(fault: str, copy: Any, mesh: object) -> Stack:
    copy.blocks[2].merges = fault == "output_gradients_merged"
    return Stack([copy.blocks[number] for number in own_numbers(DEPTH)])


def _train_step(fault: str, module: Any, optimizer: Any, inputs: Any, target: Tensor) -> Any:
    (x, mask), rank = inputs, dist.get_rank()
    if not hasattr(module, "schedule"):
        stage = PipelineStage(module, rank, dist.get_world_size(), torch.device("cpu"))
        kind = Schedule1F1B if fault == "1f1b" else ScheduleGPipe
        scales = fault != "loss_not_normalised"
        module.schedule = kind(stage, MICRO_BATCHES, mse_loss, scale_grads=scales)
    if fault == "mask_left_behind" and rank:
        module.kept_mask = mask.chunk(MICRO_BATCHES)[0]
    losses: list[Tensor] = []
    module.schedule.step(*([] if rank else [x]), mask=mask, target=target, losses=losses)
    optimizer.step()
    optimizer.zero_grad()
    return torch.stack(losses).mean() if losses else None


def _saved_name(fault: str, name: str) -> str:
    return name if fault == "layer_names_collide" else _rename(name)


def _save(fault: str, module: nn.Module, folder: Path) -> None:
    state = {_saved_name(fault, name): each for name, each in module.state_dict().items()}
    torch.save(state, folder / f"{dist.get_rank()}.pt")


def _load(fault: str, module: nn.Module, folder: Path) -> None:
    merged = {k: v for file in sorted(folder.glob("?.pt")) for k, v in torch.load(file).items()}
    module.load_state_dict({name: merged[_saved_name(fault, name)] for name in module.state_dict()})
