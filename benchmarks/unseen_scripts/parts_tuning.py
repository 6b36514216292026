"""The tuning half's own layers, losses and optimizers."""

import torch
import torch.nn.functional as F
from changes import Part
from layers import HEADS, LENGTH, WIDTH, Attention, Gated
from torch import nn


class RotaryAttention(Attention):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.register_buffer("frequencies", torch.empty(WIDTH // HEADS // 2), persistent=False)

    def fill_buffers(self):
        self.frequencies.copy_(50.0 ** -torch.linspace(0, 0.5, len(self.frequencies)))

    def rotate(self, x):
        angles = torch.arange(LENGTH)[:, None] * self.recipe.upcast(self.frequencies)
        cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def heads(self, x):
        q, k, v = super().heads(x)
        return self.rotate(q), self.rotate(k), v


class FixedBatchNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class RmsNorm(Part, area="norm"):
    def make_norm(self):
        return nn.RMSNorm(WIDTH, eps=1e-5)


class SwiGlu(Part, area="feed-forward"):
    def make_feed_forward(self):
        return Gated(self)


class Rotary(Part, area="positions", when=lambda f: f.tokens):
    def make_positions(self):
        return nn.Identity()

    def make_attention(self):
        return RotaryAttention(self)


class FrozenBatchNorm(
    Part, area="image norm", when=lambda f: f.model == "conv" and f.precision != "fsdp_policy"
):
    def make_image_norm(self, channels):
        return FixedBatchNorm(channels).eval()


class MaxPool(Part, area="pool", when=lambda f: f.model == "conv"):
    def pool(self, images):
        return F.max_pool2d(images, 2)


class LabelSmoothing(Part, area="class loss"):
    def class_loss(self, logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1)


class RmsProp(Part, area="optimizer", when=lambda f: f.optimizer == "Adam"):
    def make_optimizer(self):
        return torch.optim.RMSprop(self.groups(), lr=self.f.rate / 10, eps=1e-6, momentum=0.5)


class Nesterov(Part, area="optimizer", when=lambda f: f.optimizer == "SGD" and f.momentum):
    def settings(self):
        return super().settings() | {"nesterov": True}
