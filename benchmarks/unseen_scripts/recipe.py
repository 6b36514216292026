"""The training that both halves share, in methods that a change can override one at a time."""

import itertools
import math
import zlib

import numpy as np
import torch
import torch.nn.functional as F
from layers import (
    CHANNELS,
    CLASSES,
    INPUTS,
    LENGTH,
    PIXELS,
    VOCABULARY,
    WIDTH,
    Adapted,
    Attention,
    FeedForward,
    Model,
    Sinusoids,
    layers_of,
)
from sharding import Sharding, summed
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils import checkpoint, data

BATCH, ROWS, IGNORED, WARM_UP, TOTAL_STEPS = 8, 96, -100, 4, 12
MEAN, DEVIATION, VALUE_WEIGHT = 0.5, 0.29, 0.3
DTYPES = {"cast": torch.bfloat16, "float64": torch.float64}


class Recipe(Sharding):
    def __init__(self, features, weights_file):
        self.f, self.weights_file = features, weights_file
        self.cuts = {}
        """For each weight that is cut by hand: the axis, the indices, and the whole's shape."""

    # The model

    def make_norm(self):
        return nn.LayerNorm(WIDTH)

    def make_image_norm(self, channels):
        return nn.GroupNorm(2, channels)

    def make_positions(self):
        return Sinusoids()

    def make_attention(self):
        return Attention(self)

    def make_feed_forward(self):
        return FeedForward(self)

    def make_dropout(self):
        return nn.Dropout(self.f.dropout)

    def make_adapter(self, base):
        return Adapted(base, scale=2.0)

    def activate(self, x):
        return getattr(F, self.f.activation)(x)

    def attend(self, q, k, v, rate):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)

    def route(self, logits):
        top, chosen = logits.topk(2, -1)
        return top.softmax(-1), chosen

    def mix(self, experts, tokens, shares, chosen):
        total = torch.zeros_like(tokens)
        for number, expert in enumerate(experts):
            rows, place = torch.where(chosen == number)
            result = expert(tokens[rows]) * shares[rows, place, None]
            total = total.index_add(0, rows, result.to(total.dtype))
        return total

    def pool(self, images):
        return F.avg_pool2d(images, 2)

    def add(self, x, branch):
        return x + branch

    def call_block(self, block, x):
        if self.f.checkpointing and block.training:
            return checkpoint.checkpoint(block, x, use_reentrant=False)
        return block(x)

    def finish(self, logits):
        return logits

    def hidden_states(self, h):
        return h

    def upcast(self, x):
        return x if self.f.precision == "float64" else x.float()

    # Start values. They are drawn in float32 in any precision, so that they are the same in all.

    def seed_weights(self):
        torch.manual_seed(self.f.weight_seed + (self.data_rank if self.f.seed_per_rank else 0))

    def seed_dropout(self):
        torch.manual_seed(self.f.seed + 100 + self.data_rank)

    def initialise(self, model):
        self.seed_weights()
        for each in model.modules():
            if hasattr(each, "reset_parameters"):
                self.reset(each)

    def reset(self, layer):
        layer.reset_parameters()
        if isinstance(layer, nn.Embedding):
            nn.init.normal_(layer.weight, std=0.3)

    def tie(self, model):
        if self.f.tied:
            model.head.weight = model.stem.weight

    def make_pretrained(self):
        with torch.device("meta"):
            shapes = Model(self).state_dict()
        state = {}
        for name, like in shapes.items():
            generator = np.random.default_rng([self.f.seed, zlib.crc32(name.encode())])
            values = 0.2 * generator.standard_normal(like.shape)
            if like.ndim == 1 and not name.endswith(("bias", "mean")):
                values = np.exp(values)
            state[name] = torch.from_numpy(np.asarray(values, np.float32)).to(like.dtype)
        if self.f.tied:
            state["head.weight"] = state["stem.weight"]
        return state

    def pretrained(self):
        return torch.load(self.weights_file) if self.f.start == "file" else self.make_pretrained()

    def load(self, model, state):
        for name, own in model.state_dict().items():
            if isinstance(own, DTensor) and name in state:
                state[name] = distribute_tensor(state[name], own.device_mesh, own.placements)
        model.load_state_dict(state, strict=False)

    def add_adapters(self, model):
        self.seed_weights()
        model.requires_grad_(False)
        for each in layers_of(model, Attention):
            each.qkv = self.make_adapter(each.qkv)
        for each in layers_of(model, FeedForward):
            each.up = self.make_adapter(each.up)

    def convert(self, model):
        if self.f.precision in DTYPES:
            model.to(DTYPES[self.f.precision])
        if self.f.precision == "float64":
            torch.set_default_dtype(torch.float64)

    def fill_buffers(self, model):
        for each in model.modules():
            if hasattr(each, "fill_buffers"):
                each.fill_buffers()

    def build(self):
        """Returns the model, and what the loop calls."""
        with torch.device("meta" if self.f.meta else "cpu"):
            model = Model(self)
        if self.f.meta == "sharded":
            self.convert(model)
            self.parallelize(model).to_empty(device="cpu")
            self.load(model, self.pretrained())
            self.fill_buffers(model)
            return model, model
        if self.f.meta:
            model.to_empty(device="cpu")
        if self.f.start == "drawn" or not self.f.meta:
            self.initialise(model)
        self.tie(model)
        if self.f.start != "drawn":
            self.load(model, self.pretrained())
        if self.f.lora:
            self.add_adapters(model)
        self.convert(model)
        self.fill_buffers(model)
        return model, self.parallelize(model)

    # Data

    def make_rows(self):
        f, generator = self.f, np.random.default_rng(self.f.seed)
        if f.tokens:
            ids = generator.integers(VOCABULARY, size=(ROWS, LENGTH + 1))
            inputs, labels = ids[:, :-1].copy(), ids[:, 1:].copy()
            unlabelled = np.arange(LENGTH) >= generator.integers(2, LENGTH + 1, size=(ROWS, 1))
        else:
            shape = (CHANNELS, PIXELS, PIXELS) if f.model == "conv" else (INPUTS,)
            inputs = generator.random((ROWS, *shape), np.float32)
            labels = generator.integers(CLASSES, size=ROWS)
            unlabelled = generator.random(ROWS) < 0.2
        if f.padded:
            labels[unlabelled] = IGNORED
        targets = generator.standard_normal((*labels.shape, 2), np.float32)
        rows = {"row": np.arange(ROWS), "inputs": inputs, "labels": labels, "targets": targets}
        return {name: torch.from_numpy(each) for name, each in rows.items()}

    def make_sampler(self, rows):
        return data.DistributedSampler(rows, self.f.data_ranks, self.data_rank, seed=self.f.seed)

    def own_rows(self, step):
        rows = torch.arange(step * BATCH, (step + 1) * BATCH) % ROWS
        if self.f.loader == "strided":
            return rows[self.data_rank :: self.f.data_ranks]
        return rows.chunk(self.f.data_ranks)[self.data_rank]

    def batches(self):
        rows = self.make_rows()
        if self.f.loader != "sampler":
            for step in itertools.count():
                yield {name: each[self.own_rows(step)] for name, each in rows.items()}
        dataset = data.StackDataset(**rows)
        sampler = self.make_sampler(dataset)
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from data.DataLoader(dataset, BATCH // self.f.data_ranks, sampler=sampler)

    def split(self, batch):
        chunks = zip(*(each.chunk(self.f.accumulate) for each in batch.values()), strict=True)
        return [dict(zip(batch, chunk, strict=True)) for chunk in chunks]

    def standardise(self, inputs):
        return (inputs - MEAN) / DEVIATION

    def prepare(self, inputs):
        if self.f.tokens:
            return inputs
        inputs = self.standardise(inputs.double() if self.f.precision == "float64" else inputs)
        return inputs.bfloat16() if self.f.precision == "cast" else inputs

    # The loss

    def forward(self, piece):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.f.precision == "autocast"):
            outputs = self.wrapped(self.prepare(piece["inputs"]))
        if isinstance(outputs, tuple):
            return dict(zip(("logits", "hidden"), outputs, strict=True))
        return outputs if isinstance(outputs, dict) else {"logits": outputs}

    def class_loss(self, logits, labels):
        """A sum over the rows that have a label."""
        return F.cross_entropy(logits, labels, reduction="sum")

    def value_loss(self, values, targets):
        return VALUE_WEIGHT * (values - targets).square().sum()

    def loss_sum(self, outputs, piece):
        logits, labels = self.upcast(outputs["logits"]), piece["labels"]
        total = self.class_loss(logits.flatten(0, -2), labels.flatten())
        if "value" in outputs:
            values, kept = self.upcast(outputs["value"]), labels != IGNORED
            total = total + self.value_loss(values[kept], piece["targets"][kept])
        return total

    def count_labels(self, batch):
        """In the global batch."""
        if not self.f.padded:
            return batch["labels"].numel() * self.f.data_ranks
        return max(1, summed((batch["labels"] != IGNORED).sum(), self.data_group).item())

    def normalise(self, total, piece, count):
        if self.f.normalise == "mean":
            return total / piece["labels"].numel() / self.f.accumulate
        return total * self.f.data_ranks / count if self.f.normalise == "before" else total

    def late_factor(self, count):
        """What the gradients are multiplied by, once they are averaged over the ranks."""
        return self.f.data_ranks / count if self.f.normalise == "after" else 1.0

    def backward(self, loss):
        loss.backward()

    def rescale(self, count):
        for weight in self.weights if self.f.normalise == "after" else ():
            weight.grad.mul_(self.late_factor(count))

    # The update

    def gradient_norm(self):
        return sum(self.squared_norm(each) for each in self.weights).sqrt()

    def clip_factor(self, norm):
        return (self.f.limit / (norm + 1e-6)).clamp(max=1.0).item()

    def clip(self):
        if self.f.clip == "value":
            nn.utils.clip_grad_value_(self.weights, self.f.limit / 10, foreach=False)
        elif self.f.clip == "torch" and not self.f.tensor:
            nn.utils.clip_grad_norm_(self.weights, self.f.limit)
        elif self.f.clip == "torch":
            norm, by_mesh = self.gradient_norm(), {}  # torch takes no list that mixes meshes
            for weight in self.weights:
                by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
            for weights in by_mesh.values():
                nn.utils.clip_grads_with_norm_(weights, self.f.limit, norm)
        elif self.f.clip == "by_hand":
            factor = self.clip_factor(self.gradient_norm())
            for weight in self.weights:
                weight.grad.mul_(factor)

    def groups(self):
        matrices = [each for each in self.weights if each.ndim > 1]
        others = [each for each in self.weights if each.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": self.f.decay},
            {"params": others, "weight_decay": 0.0},
        ]
        return [each for each in groups if each["params"]]

    def settings(self):
        if self.f.optimizer == "SGD":
            return {"lr": self.f.rate * 10, "momentum": self.f.momentum}
        return {"lr": self.f.rate, "betas": (0.9, 0.95), "eps": 1e-8}

    def make_optimizer(self):
        return getattr(torch.optim, self.f.optimizer)(self.groups(), **self.settings())

    def rate_factor(self, step):
        if self.f.schedule == "warm_up":
            return min(step / WARM_UP, 1.0)
        if self.f.schedule == "cosine":
            return 0.55 + 0.45 * math.cos(math.pi * step / TOTAL_STEPS)
        return 0.9**step

    def make_schedule(self):
        return torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.rate_factor)

    def update(self):
        self.optimizer.step()

    def advance_schedule(self):
        if self.schedule:
            self.schedule.step()

    def clear_gradients(self):
        self.model.zero_grad()

    # The loop

    def evaluate(self, batch):
        self.model.eval()
        with torch.no_grad():
            self.forward(batch)
        self.model.train()

    def accumulate(self, batch, count):
        pieces = self.split(batch)
        for piece in pieces:
            with self.syncing(last=piece is pieces[-1]):
                total = self.loss_sum(self.forward(piece), piece)
                self.backward(self.normalise(total, piece, count))

    def train_step(self, batch):
        count = self.count_labels(batch)
        self.accumulate(batch, count)
        self.reduce_gradients()
        self.rescale(count)
        self.clip()
        self.update()
        self.advance_schedule()
        self.clear_gradients()

    def set_up(self):
        self.model, self.wrapped = self.build()
        self.weights = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = self.make_optimizer()
        self.schedule = self.make_schedule() if self.f.schedule else None
        self.seed_dropout()

    def train(self, steps):
        self.set_up()
        for step, batch in enumerate(itertools.islice(self.batches(), steps)):
            self.step = step
            if self.f.evaluates and step:
                self.evaluate(batch)
            self.train_step(batch)
