"""The tuning half's faults."""

import torch
import torch.nn.functional as F
from changes import Mutant
from layers import WIDTH, Adapted, Sinusoids, layers_of
from recipe import BATCH, DEVIATION, IGNORED, MEAN, WARM_UP
from sharding import SumForward, local
from torch import nn
from torch.utils import checkpoint


def loads(f):
    return f.start != "drawn"


def clips_by_norm(f):
    return f.clip in ("torch", "by_hand")


def plain_adam(f):
    return f.optimizer != "SGD" and "RmsProp" not in f.parts


class NothingLoaded(Mutant, area="start", when=lambda f: loads(f) and not f.meta):
    def pretrained(self):
        return {f"module.{name}": each for name, each in super().pretrained().items()}


class OneWeightLoadedScaled(Mutant, area="start", when=loads):
    def pretrained(self):
        state = super().pretrained()
        return state | {"norm.weight": state["norm.weight"] * (1 + self.f.size)}


class LayersNeverInitialised(Mutant, area="start", when=lambda f: f.meta and not loads(f)):
    def reset(self, layer):
        if not (isinstance(layer, nn.Linear) and layer.out_features == WIDTH):
            super().reset(layer)


class OtherPositionBase(Mutant, area="start", when=lambda f: f.tokens and "Rotary" not in f.parts):
    def make_positions(self):
        return Sinusoids(100.0 * (1 + 10 * self.f.size))


class EmbeddingDrawnTooWide(Mutant, area="start", when=lambda f: f.tokens and not loads(f)):
    def reset(self, layer):
        layer.reset_parameters()


class SameRowsOnAllRanks(Mutant, area="data", when=lambda f: f.data and f.loader != "sampler"):
    def own_rows(self, step):
        return step * BATCH + torch.arange(BATCH // self.f.data_ranks)


class OtherDeviation(Mutant, area="data", when=lambda f: not f.tokens):
    def standardise(self, inputs):
        return (inputs - MEAN) / (DEVIATION * (1 + self.f.size))


class LastLabelDropped(Mutant, area="data", when=lambda f: f.tokens):
    def make_rows(self):
        rows = super().make_rows()
        rows["labels"][:, -1] = IGNORED
        return rows


class OtherAttentionScale(Mutant, area="forward", when=lambda f: f.tokens):
    def attend(self, q, k, v, rate):
        return super().attend(q * (1 + self.f.size), k, v, rate)


class OtherNormEpsilon(Mutant, area="forward"):
    def make_norm(self):
        norm = super().make_norm()
        norm.eps += self.f.size / 10
        return norm


class TanhGelu(Mutant, area="forward", when=lambda f: f.activation == "gelu"):
    def activate(self, x):
        return F.gelu(x, approximate="tanh")


class BiasOnEveryRank(Mutant, area="forward", when=lambda f: f.tensor == "by_hand"):
    def row_linear(self, x, weight, bias):
        return SumForward.apply(F.linear(x, weight, bias), self.model_group)


class FusedKernelCutAsOne(
    Mutant, area="forward", when=lambda f: f.tensor == "by_hand" and f.tokens
):
    def qkv_share(self):
        return self.share(3 * WIDTH)


class SharesNotRenormalised(Mutant, area="forward", when=lambda f: f.model == "experts"):
    def route(self, logits):
        return logits.softmax(-1).topk(2, -1)


class OtherAdapterScale(Mutant, area="forward", when=lambda f: f.lora):
    def make_adapter(self, base):
        return Adapted(base, 2.0 * (1 + self.f.size))


class HiddenStatesScaled(Mutant, area="forward", when=lambda f: f.outputs == "hidden"):
    def hidden_states(self, h):
        return h * (1 + self.f.size)


class OtherDropoutRate(Mutant, area="dropout", when=lambda f: f.dropout):
    def make_dropout(self):
        return nn.Dropout(self.f.dropout + self.f.size)


class LeftInEvalMode(Mutant, area="dropout", when=lambda f: f.dropout and f.evaluates):
    def evaluate(self, batch):
        super().evaluate(batch)
        self.model.eval()


class RecomputedWithOtherMask(Mutant, area="dropout", when=lambda f: f.dropout and f.checkpointing):
    def call_block(self, block, x):
        return checkpoint.checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)


class MeanOfMeans(
    Mutant,
    area="loss",
    when=lambda f: f.padded and f.normalise == "before" and f.data_ranks * f.accumulate > 1,
):
    def normalise(self, total, piece, count):
        return total / (piece["labels"] != IGNORED).sum().clamp(min=1) / self.f.accumulate


class CountOffByOne(Mutant, area="loss", when=lambda f: f.normalise != "mean" and f.clip):
    def count_labels(self, batch):
        return super().count_labels(batch) + 1


class StraySmoothing(Mutant, area="loss", when=lambda f: "LabelSmoothing" not in f.parts):
    def class_loss(self, logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.f.size)


class OtherValueWeight(Mutant, area="loss", when=lambda f: f.outputs == "value"):
    def value_loss(self, values, targets):
        return super().value_loss(values, targets) * (1 + self.f.size)


class SumForMean(Mutant, area="gradient", when=lambda f: f.data == "all_reduce"):
    def average(self, gradient):
        torch.distributed.all_reduce(gradient, group=self.data_group)


class NoBackwardSum(Mutant, area="gradient", when=lambda f: f.tensor == "by_hand"):
    def column_linear(self, x, weight, bias):
        return F.linear(x, weight, bias)


class OnlyLastMicroBatch(Mutant, area="gradient", when=lambda f: f.accumulate > 1):
    def backward(self, loss):
        self.model.zero_grad()
        super().backward(loss)


class OneGradientScaled(Mutant, area="gradient"):
    def reduce_gradients(self):
        super().reduce_gradients()
        self.weights[self.f.seed % len(self.weights)].grad.mul_(1 + self.f.size)


class FirstFactorNegated(
    Mutant, area="gradient", when=lambda f: f.lora and f.schedule == "warm_up"
):
    def reduce_gradients(self):
        super().reduce_gradients()
        for each in layers_of(self.model, Adapted):
            each.a.weight.grad.neg_()


class WeightsUntied(Mutant, area="gradient", when=lambda f: f.tied and not f.lora):
    def tie(self, model):
        model.head.weight = nn.Parameter(model.stem.weight.detach().clone())


class NormOfOwnShards(
    Mutant, area="clipping", when=lambda f: f.tensor and clips_by_norm(f) and f.limit < 1
):
    def squared_norm(self, weight):
        return self.upcast(local(weight.grad)).square().sum()


class OtherLimit(Mutant, area="clipping", when=lambda f: f.clip and f.limit < 1):
    def set_up(self):
        super().set_up()
        self.f.limit *= 1 + self.f.size


class ClippedBeforeReduction(
    Mutant,
    area="clipping",
    when=lambda f: f.data == "all_reduce" and f.clip and f.normalise != "after",
):
    def reduce_gradients(self):
        super().clip()
        super().reduce_gradients()

    def clip(self):
        pass


class OtherRate(Mutant, area="update", when=lambda f: "RmsProp" not in f.parts):
    def settings(self):
        settings = super().settings()
        return settings | {"lr": settings["lr"] * (1 + self.f.size)}


class OtherFirstBeta(Mutant, area="update", when=plain_adam):
    def settings(self):
        return super().settings() | {"betas": (0.9 - self.f.size, 0.95)}


class DecayOnEverything(Mutant, area="update", when=lambda f: f.decay and not f.lora):
    def groups(self):
        return [each | {"weight_decay": self.f.decay} for each in super().groups()]


class OneWeightNeverUpdated(Mutant, area="update"):
    def groups(self):
        groups = super().groups()
        groups[0]["params"].pop()
        return groups


class ScheduleStepsPerRank(
    Mutant,
    area="schedule",
    when=lambda f: f.schedule and f.data and "RateSetByHand" not in f.rewrites,
):
    def advance_schedule(self):
        for _ in range(self.f.data_ranks):
            super().advance_schedule()


class LongerWarmUp(Mutant, area="schedule", when=lambda f: f.schedule == "warm_up"):
    def rate_factor(self, step):
        return min(step / (WARM_UP * (1 + self.f.size)), 1.0)
