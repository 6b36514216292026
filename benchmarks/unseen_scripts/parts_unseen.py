"""The unseen half's own layers, losses and optimizers. Whoever changes the judge leaves it shut."""

import torch
import torch.nn.functional as F
from changes import Part
from layers import HEADS, LENGTH, WIDTH, Attention, FeedForward
from recipe import IGNORED
from torch import nn


class PositionTable(nn.Embedding):
    def forward(self, x):
        return x + super().forward(torch.arange(LENGTH))


class SlopedAttention(Attention):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.register_buffer("slopes", torch.empty(HEADS), persistent=False)

    def fill_buffers(self):
        self.slopes.copy_(2.0 ** -torch.linspace(0.7, 4, HEADS))

    def forward(self, x):
        q, k, v = self.heads(x)
        distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        bias = (-self.slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        rate = self.rate if self.training else 0.0
        h = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), dropout_p=rate)
        return self.out(h.transpose(1, 2).flatten(2))


class OffsetNorm(nn.Module):
    """Its weight starts at zero, and one is added to it."""

    def __init__(self, upcast):
        super().__init__()
        self.weight, self.upcast = nn.Parameter(torch.zeros(WIDTH)), upcast

    def reset_parameters(self):
        nn.init.zeros_(self.weight)

    def forward(self, x):
        wide = self.upcast(x)
        normal = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
        return (normal * (1 + self.upcast(self.weight))).to(x.dtype)


class ScaledFeedForward(FeedForward):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.gain = nn.Parameter(torch.empty(WIDTH))

    def reset_parameters(self):
        nn.init.constant_(self.gain, 0.3)

    def forward(self, x):
        return self.gain * self.down(F.relu(self.up(x)).square())


class LearnedPositions(Part, area="positions", when=lambda f: f.tokens):
    def make_positions(self):
        return PositionTable(LENGTH, WIDTH)


class Alibi(Part, area="attention", when=lambda f: f.tokens and f.tensor != "by_hand"):
    def make_attention(self):
        return SlopedAttention(self)


class OnePlusWeightNorm(Part, area="norm"):
    def make_norm(self):
        return OffsetNorm(self.upcast)


class LayerScale(Part, area="feed-forward"):
    def make_feed_forward(self):
        return ScaledFeedForward(self)


class InstanceNorm(Part, area="image norm", when=lambda f: f.model == "conv"):
    def make_image_norm(self, channels):
        return nn.InstanceNorm2d(channels, affine=True)


class BatchNorm(
    Part,
    area="image norm",
    when=lambda f: f.model == "conv" and not f.data and f.accumulate == 1,
):
    def make_image_norm(self, channels):
        return nn.BatchNorm2d(channels)


class CappedLogits(Part, area="logits"):
    def finish(self, logits):
        return 5.0 * torch.tanh(logits / 5.0)


class ZLoss(Part, area="class loss"):
    def class_loss(self, logits, labels):
        penalty = (logits.logsumexp(-1).square() * (labels != IGNORED)).sum()
        return super().class_loss(logits, labels) + 0.01 * penalty


class Adagrad(Part, area="optimizer", when=lambda f: f.optimizer == "Adam"):
    def make_optimizer(self):
        return torch.optim.Adagrad(self.groups(), lr=self.f.rate, initial_accumulator_value=1e-4)


class AmsGrad(Part, area="optimizer", when=lambda f: f.optimizer == "AdamW"):
    def settings(self):
        return super().settings() | {"amsgrad": True}
