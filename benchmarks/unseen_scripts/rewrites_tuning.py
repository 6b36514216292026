"""The tuning half's other ways to compute the same."""

import math

import torch
import torch.nn.functional as F
from changes import Rewrite
from layers import HIDDEN, WIDTH, causal_scores
from recipe import IGNORED
from torch import nn


class WrittenOutLayerNorm(nn.LayerNorm):
    def forward(self, x):
        wide = self.upcast(x)
        centred = wide - wide.mean(-1, keepdim=True)
        normal = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + self.eps)
        return (normal * self.weight + self.bias).to(x.dtype)


class NormByFormula(Rewrite, area="norm"):
    def make_norm(self):
        norm = WrittenOutLayerNorm(WIDTH)
        norm.upcast = self.upcast
        return norm


class EagerAttention(Rewrite, area="attention", when=lambda f: f.tokens):
    def attend(self, q, k, v, rate):
        return F.dropout(self.upcast(causal_scores(q, k)).softmax(-1).to(v.dtype), rate) @ v


class ActivationByFormula(Rewrite, area="activation", when=lambda f: f.activation != "tanh"):
    def activate(self, x):
        if self.f.activation == "relu":
            return torch.where(x > 0, x, 0.0)
        if self.f.activation == "silu":
            return x * x.sigmoid()
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


class LossByLogSumExp(Rewrite, area="class loss"):
    def class_loss(self, logits, labels):
        picked = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
        return ((logits.logsumexp(-1) - picked) * (labels != IGNORED)).sum()


class SoftmaxBeforeTopK(Rewrite, area="routing", when=lambda f: f.model == "experts"):
    def route(self, logits):
        top, chosen = self.upcast(logits).softmax(-1).topk(2, -1)
        return (top / top.sum(-1, keepdim=True)).to(logits.dtype), chosen


class ReversedMicroBatches(Rewrite, area="micro-batches", when=lambda f: f.accumulate > 1):
    def split(self, batch):
        return super().split(batch)[::-1]


class OneFlatAllReduce(Rewrite, area="reduction", when=lambda f: f.data == "all_reduce"):
    def reduce_gradients(self):
        flat = torch.cat([each.grad.flatten() for each in self.weights])
        self.average(flat)
        pieces = flat.split([each.numel() for each in self.weights])
        for weight, piece in zip(self.weights, pieces, strict=True):
            weight.grad.copy_(piece.view_as(weight))


class BucketViews(Rewrite, area="reduction", when=lambda f: f.data == "ddp"):
    def ddp_options(self):
        return {"gradient_as_bucket_view": True}


class InterleavedShards(Rewrite, area="cut", when=lambda f: f.tensor == "by_hand"):
    def hidden_share(self, name):
        return torch.arange(HIDDEN)[self.model_rank :: self.f.model_ranks]


class ClippingByHand(Rewrite, area="clipping", when=lambda f: f.clip == "torch"):
    def clip(self):
        factor = self.clip_factor(self.gradient_norm())
        for weight in self.weights:
            weight.grad.mul_(factor)


class ForeachOptimizer(Rewrite, area="optimizer", when=lambda f: not f.tensor):
    def settings(self):
        return super().settings() | {"foreach": True}


class RateSetByHand(Rewrite, area="schedule", when=lambda f: f.schedule):
    def make_schedule(self):
        self.rates = [group["lr"] for group in self.optimizer.param_groups]

    def update(self):
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * self.rate_factor(self.step)
        super().update()


class FunctionalDropout(Rewrite, area="dropout", when=lambda f: f.dropout):
    def make_dropout(self):
        return lambda x: F.dropout(x, self.f.dropout, self.model.training)
