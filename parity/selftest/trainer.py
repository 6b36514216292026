"""The candidate's loss, step and checkpoints: the `hooks` of its `TorchModule`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parity.selftest import transformer
from parity.selftest.collectives import all_reduce, sum_over_ranks
from parity.selftest.cuts import cut_of
from parity.selftest.transformer import CLIP_NORM, VOCABULARY, Lamb


@dataclass(frozen=True)
class Trainer:
    """Correct unless `fault` names a branch."""

    fault: str
    lamb: bool

    def gather(self, name: str, shards: Sequence[Tensor]) -> Tensor:
        return cut_of(name, self.fault).join(shards)

    def loss(self, output: Tensor, target: Tensor, module: Any) -> Tensor:
        """Cross-entropy over logits that are split by vocabulary."""
        if self.fault == "runs_unsharded":
            return transformer.loss(output, target, module)
        logits = module.head.local_logits
        logits = logits.to(module.norm.weight.dtype)
        ids = dist.get_rank() * logits.shape[-1] + torch.arange(logits.shape[-1])
        chosen = sum_over_ranks((logits * (ids == target[..., None])).sum(-1))
        if self.fault == "gathered_logits":
            logits = output.to(logits.dtype)
        elif self.fault != "padding_in_softmax":
            logits = logits.masked_fill(ids >= VOCABULARY, -torch.inf)
        peak = all_reduce(logits.amax(-1), dist.ReduceOp.MAX)
        total = sum_over_ranks((logits - peak[..., None]).exp().sum(-1))
        loss = module.loss_scale * (total.log() + peak - chosen).mean()
        return sum_over_ranks(loss) if self.fault == "loss_times_n" else loss

    def finish_gradients(self, module: Any) -> None:
        if self.fault in ("reduction_put_off", "gradient_summed_twice"):
            gain = module.blocks[1].attention.q_norm.weight
            gain.grad = all_reduce(gain.grad)

    def optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        if self.lamb:
            return Lamb(parameters, self._norm)
        optimizer = transformer.sgd(parameters)
        return _WholeMomentum(optimizer) if self.fault == "slots_replicated" else optimizer

    def step(self, module: Any, optimizer: Any) -> None:
        overflows = transformer.unscale(module, dist.get_rank() == dist.get_world_size() - 1)
        factor = self._clip_factor(module)
        if self.fault != "skip_unshared":
            overflows = bool(all_reduce(torch.tensor(float(overflows))))
        if overflows:
            module.loss_scale /= 2
            return
        if self.fault != "clip_on_one_rank" or dist.get_rank() == 0:
            for gradient in transformer.gradients_of(module):
                gradient *= factor
        optimizer.step()

    def save(self, module: Any, optimizer: Any, folder: Path) -> None:
        """Whole tensors, so that any number of ranks can load them."""
        saved = {"buffers": dict(module.named_buffers())}
        for name, weight in module.named_parameters():
            saved[name] = {"value": weight.detach(), **optimizer.state.get(weight, {})}
            if cut := getattr(weight, "cut", None):
                if self.fault == "fused_merged_wrongly" and name.startswith("blocks.1."):
                    cut = replace(cut, fused=1)
                saved[name] = {
                    slot: cut.gather(value) if value.shape == weight.shape else value
                    for slot, value in saved[name].items()
                }
        if dist.get_rank() == 0:
            torch.save(saved, folder / "whole.pt")

    def load(self, module: Any, optimizer: Any, folder: Path) -> None:
        saved = torch.load(folder / "whole.pt")
        module.load_state_dict(saved["buffers"], strict=False)
        for name, weight in module.named_parameters():
            cut = getattr(weight, "cut", None)
            value = saved[name].pop("value")
            weight.data = cut.take(value) if cut else value
            for slot, whole in saved[name].items():
                if not cut or self.fault == "slots_replicated":
                    optimizer.state[weight][slot] = whole
                elif self.fault == "one_ranks_slots" and name.startswith("blocks.1.attention."):
                    optimizer.state[weight][slot] = cut.take(whole, rank=0)
                else:
                    optimizer.state[weight][slot] = cut.take(whole)

    def _clip_factor(self, module: Any) -> Tensor:
        """The norm counts every shard, and rank 0's copy of what is replicated."""
        shards = copies = module.loss_scale.new_zeros(())
        for weight in (each for each in module.parameters() if each.grad is not None):
            squares = weight.grad.nan_to_num(posinf=0).square().sum()
            if hasattr(weight, "cut"):
                shards = shards + squares
            else:
                copies = copies + squares
        if self.fault == "clip_misses_shards":
            total = shards + copies
        elif self.fault == "clip_counts_replicas":
            total = all_reduce(shards + copies)
        else:
            total = all_reduce(shards + copies * (dist.get_rank() == 0))
        return (CLIP_NORM / (total.sqrt() + 1e-6)).clamp(max=1)

    def _norm(self, value: Tensor, weight: Tensor) -> Tensor:
        if hasattr(weight, "cut") and self.fault != "lamb_per_shard":
            return all_reduce(value.square().sum()).sqrt()
        return value.norm()


class _WholeMomentum(torch.optim.Optimizer):
    """Takes the right step, but every rank keeps all of the momentum."""

    def __init__(self, sgd: torch.optim.SGD) -> None:
        super().__init__(sgd.param_groups, sgd.defaults)

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for weight in group["params"]:
            cut, slots = getattr(weight, "cut", None), self.state[weight]
            gradient = cut.gather(weight.grad) if cut else weight.grad
            momentum = group["momentum"] * slots.get("momentum_buffer", 0) + gradient
            slots["momentum_buffer"] = momentum
            weight -= group["lr"] * (cut.take(momentum) if cut else momentum)
