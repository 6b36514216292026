"""The unseen half's faults. Whoever changes the judge leaves it shut."""

import torch
import torch.nn.functional as F
from changes import Mutant
from layers import HIDDEN, LENGTH, Adapted, Attention, layers_of
from recipe import IGNORED, VALUE_WEIGHT
from sharding import SumForward, summed
from torch import nn
from torch.utils import data


def loads(f):
    return f.start != "drawn"


def clips_by_norm(f):
    return f.clip in ("torch", "by_hand") and f.limit < 1


def plain_adam(f):
    return f.optimizer != "SGD" and "Adagrad" not in f.parts


def plain_attention(f):
    return f.tokens and "Alibi" not in f.parts


class OneKeyMissing(Mutant, area="start", when=lambda f: loads(f) and not f.meta):
    def pretrained(self):
        state = super().pretrained()
        del state[[name for name in state if name.endswith("down.weight")][-1]]
        return state


class SquareKernelTransposed(Mutant, area="start", when=lambda f: loads(f) and f.tokens):
    def pretrained(self):
        state, name = super().pretrained(), "blocks.0.attention.out.weight"
        return state | {name: state[name].T.contiguous()}


class LoadedFromCoarseCopy(Mutant, area="start", when=loads):
    def pretrained(self):
        state, grid = super().pretrained(), self.f.size
        return {n: (v / grid).round() * grid if v.ndim == 2 else v for n, v in state.items()}


class BuffersLeftAtZero(
    Mutant,
    area="start",
    when=lambda f: f.meta and f.tokens and ("Alibi" in f.parts or "positions" not in f.areas),
):
    def fill_buffers(self, model):
        for each in model.buffers():
            each.zero_()


class NormStartsOffOne(Mutant, area="start", when=lambda f: not loads(f) and "norm" not in f.areas):
    def reset(self, layer):
        super().reset(layer)
        if isinstance(layer, nn.LayerNorm):
            nn.init.constant_(layer.weight, 1 - self.f.size)


class SecondFactorNotZero(Mutant, area="start", when=lambda f: f.lora):
    def make_adapter(self, base):
        adapter = super().make_adapter(base)
        nn.init.constant_(adapter.b.weight, self.f.size)
        return adapter


class ShuffledOnEachRank(Mutant, area="data", when=lambda f: f.data and f.loader == "sampler"):
    def make_sampler(self, rows):
        seed = self.f.seed + self.data_rank
        return data.DistributedSampler(rows, self.f.data_ranks, self.data_rank, seed=seed)


class FirstBatchAgain(Mutant, area="data", when=lambda f: f.loader != "sampler"):
    def own_rows(self, step):
        return super().own_rows(0)


class InputsShifted(Mutant, area="data", when=lambda f: not f.tokens):
    def standardise(self, inputs):
        return super().standardise(inputs - self.f.size / 3)


class LabelsOfOtherRows(Mutant, area="data", when=lambda f: f.data_ranks < 4):
    def split(self, batch):
        return super().split(batch | {"labels": batch["labels"].flip(0)})


class WindowTooShort(Mutant, area="forward", when=plain_attention):
    def attend(self, q, k, v, rate):
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril().triu(2 - LENGTH)
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=rate)


class BranchScaled(Mutant, area="forward"):
    def add(self, x, branch):
        return torch.add(x, branch, alpha=1 - self.f.size)


class LeakyForPlainRelu(
    Mutant, area="forward", when=lambda f: f.activation == "relu" and "LayerScale" not in f.parts
):
    def activate(self, x):
        return F.leaky_relu(x, self.f.size)


class OtherTemperature(Mutant, area="forward"):
    def finish(self, logits):
        return super().finish(logits / (1 + self.f.size))


class MeanOfPartialSums(Mutant, area="forward", when=lambda f: f.tensor == "by_hand"):
    def row_linear(self, x, weight, bias):
        y = SumForward.apply(F.linear(x, weight), self.model_group) / self.f.model_ranks
        return y + bias.to(y.dtype)


class ShardsDoNotMatch(
    Mutant, area="forward", when=lambda f: f.tensor == "by_hand" and f.model != "experts"
):
    def hidden_share(self, name):
        if name == "down":
            return torch.arange(HIDDEN)[self.model_rank :: self.f.model_ranks]
        return super().hidden_share(name)


class ExpertsAtCapacity(Mutant, area="forward", when=lambda f: f.model == "experts"):
    def route(self, logits):
        shares, chosen = super().route(logits)
        place = F.one_hot(chosen).sum(1).cumsum(0).gather(1, chosen)
        return shares * (place <= 0.7 * len(logits)), chosen


class HiddenStatesCentred(Mutant, area="forward", when=lambda f: f.outputs == "hidden"):
    def hidden_states(self, h):
        return h - self.f.size * h.mean(-2, keepdim=True)


class ReplicasDrawOtherMasks(Mutant, area="dropout", when=lambda f: f.dropout and f.tensor):
    def seed_dropout(self):
        torch.manual_seed(self.f.seed + 100 + self.data_rank + 10 * self.model_rank)


class AttentionDropoutLowered(
    Mutant, area="dropout", when=lambda f: f.dropout and f.attention_dropout
):
    def set_up(self):
        super().set_up()
        for each in layers_of(self.model, Attention):
            each.rate = max(0.0, each.rate - self.f.size)


class OneBlockNeverInTrainMode(Mutant, area="dropout", when=lambda f: f.dropout):
    def train_step(self, batch):
        self.model.blocks[-1].eval()
        super().train_step(batch)


class DropoutAppliedTwice(Mutant, area="dropout", when=lambda f: f.dropout):
    def add(self, x, branch):
        return x + F.dropout(branch, self.f.dropout, self.model.training)


class DividedByOwnCount(
    Mutant, area="loss", when=lambda f: f.padded and f.data and f.normalise == "before"
):
    def count_labels(self, batch):
        return max(1, (batch["labels"] != IGNORED).sum().item()) * self.f.data_ranks


class PaddingCounted(Mutant, area="loss", when=lambda f: f.padded):
    def count_labels(self, batch):
        return batch["labels"].numel() * self.f.data_ranks


class EpsilonInTheLogarithm(Mutant, area="loss", when=lambda f: "ZLoss" not in f.parts):
    def class_loss(self, logits, labels):
        return F.nll_loss((logits.softmax(-1) + self.f.size / 10).log(), labels, reduction="sum")


class HuberForSquares(Mutant, area="loss", when=lambda f: f.outputs == "value"):
    def value_loss(self, values, targets):
        targets = targets.to(values.dtype)
        return 2 * VALUE_WEIGHT * F.huber_loss(values, targets, reduction="sum", delta=2.0)


class LossScaleNotUndone(Mutant, area="gradient"):
    def backward(self, loss):
        super().backward(loss * (1 + self.f.size))


class WrapperBypassed(Mutant, area="gradient", when=lambda f: f.data == "ddp" and not f.no_sync):
    def set_up(self):
        super().set_up()
        self.wrapper, self.wrapped = self.wrapped, self.model


class VectorsNotReduced(
    Mutant, area="gradient", when=lambda f: f.data == "all_reduce" and not f.lora
):
    def average(self, gradient):
        if gradient.ndim > 1:
            super().average(gradient)


class GradientsLinger(Mutant, area="gradient", when=lambda f: f.normalise != "after"):
    def clear_gradients(self):
        for weight in self.weights:
            weight.grad.mul_(self.f.size)


class SkipPathLeaks(Mutant, area="gradient", when=lambda f: not f.lora):
    def add(self, x, branch):
        return x + self.f.size * (x.detach() - x) + branch


class RouterDetached(Mutant, area="gradient", when=lambda f: f.model == "experts" and not f.lora):
    def route(self, logits):
        shares, chosen = super().route(logits)
        return shares.detach() + 0 * shares, chosen


class FirstFactorFrozen(Mutant, area="gradient", when=lambda f: f.lora):
    def add_adapters(self, model):
        super().add_adapters(model)
        layers_of(model, Adapted)[0].a.requires_grad_(False)


class ReplicasCountedTwice(Mutant, area="clipping", when=lambda f: f.tensor and clips_by_norm(f)):
    def squared_norm(self, weight):
        square = super().squared_norm(weight)
        return square if weight in self.cuts else summed(square, self.model_group)


class OtherClipEpsilon(Mutant, area="clipping", when=lambda f: f.clip == "by_hand" and f.limit < 1):
    def clip_factor(self, norm):
        return super().clip_factor(norm + self.f.size)


class ClippedWeightByWeight(Mutant, area="clipping", when=clips_by_norm):
    def clip(self):
        for weight in self.weights:
            weight.grad.mul_(self.clip_factor(self.squared_norm(weight).sqrt()))


class ClippedOnOneRank(
    Mutant,
    area="clipping",
    when=lambda f: f.data in ("ddp", "all_reduce") and not f.tensor and clips_by_norm(f),
):
    def clip(self):
        if self.data_rank == 0:
            super().clip()


class OtherAdamEpsilon(Mutant, area="update", when=plain_adam):
    def settings(self):
        return super().settings() | {"eps": 1e-8 + self.f.size * 1e-3}


class DecayInTheGradient(Mutant, area="update", when=lambda f: f.optimizer == "AdamW" and f.decay):
    def make_optimizer(self):
        return torch.optim.Adam(self.groups(), **self.settings())


class MomentumDamped(Mutant, area="update", when=lambda f: f.optimizer == "SGD" and f.momentum):
    def settings(self):
        return super().settings() | {"dampening": self.f.size}


class StateLostEachStep(Mutant, area="update", when=plain_adam):
    def update(self):
        self.optimizer.state.clear()
        super().update()


class ShrunkAfterTheStep(Mutant, area="update"):
    def update(self):
        super().update()
        with torch.no_grad():
            self.weights[0].mul_(1 - self.f.size * self.f.rate)


class ScheduleOneAhead(Mutant, area="schedule", when=lambda f: f.schedule in ("warm_up", "cosine")):
    def rate_factor(self, step):
        return super().rate_factor(step + 1)


class ScheduleRunsFast(Mutant, area="schedule", when=lambda f: f.schedule == "exponential"):
    def make_schedule(self):
        return torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9 * (1 - self.f.size))


class ScheduleNeverAdvanced(Mutant, area="schedule", when=lambda f: f.schedule):
    def advance_schedule(self):
        pass
