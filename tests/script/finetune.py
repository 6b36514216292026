"""A small fine-tuning script with the faults that a lenient judge lets through.

Like zoo.py it reads its form from `form.txt`, and words that end in `!` are for the candidate.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

FORM = set(Path("form.txt").read_text().split())
WIDTH, HIDDEN, CLASSES, ROWS = 16, 64, 5, 8


def on(word):
    return word in FORM or (len(sys.argv) > 1 and f"{word}!" in FORM)


class Sum(torch.autograd.Function):
    """Over the ranks, in one direction."""

    @staticmethod
    def forward(ctx, x, forward):
        ctx.backward_too, x = not forward, x.clone()
        if forward:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if ctx.backward_too:
            dist.all_reduce(gradient)
        return gradient, None


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        rates = torch.arange(1, WIDTH + 1) * (9.0 if on("fast-waves") else 0.1) + 0.1
        if on("no-buffer"):
            self.rates = rates * (1.001 if on("other-table") else 1)
        else:
            self.register_buffer("rates", rates, persistent=False)
        self.plain = rates.clone()

    def forward(self, x):
        rates = self.plain.bfloat16().float() if on("narrow-table") else self.rates.float()
        return x + (rates * torch.arange(1.0, 5.0)[:, None]).cos().to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, 2e-5 if on("other-epsilon") else 1e-5)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, bias=False)
        kind = nn.Dropout1d if on("by-channel") else nn.Dropout
        self.drop = kind(0.3 if on("other-rate") else 0.1 * on("dropout"))

    def forward(self, x):
        h = self.norm(x)
        h = self.down(F.gelu(self.up(Sum.apply(h, False) if on("split") else h)))
        h = h.half().float() if on("narrow-cast") else h
        h = Sum.apply(h, True) if on("split") else h
        if on("functional-dropout"):
            return x + F.dropout(h, self.drop.p, self.training)
        return self.drop(x + h) if on("drops-residual") else x + self.drop(h)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.waves, self.blocks = Waves(), nn.ModuleList([Block(), Block()])
        self.head, self.probe = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, 2, bias=False)
        self.probe.requires_grad_(False)
        if on("adapter"):
            self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)
            nn.init.zeros_(self.b.weight)
        if on("raw-memory"):
            self.gain = nn.Parameter(torch.empty(WIDTH))
            if not on("forgets"):
                nn.init.normal_(self.gain)

    def forward(self, x):
        x = self.waves(x[:ROWS] if on("extra-row") and not on("uses-it") else x)
        for block in self.blocks:
            keeps = {"use_reentrant": False, "preserve_rng_state": not on("new-masks")}
            x = checkpoint(block, x, **keeps) if on("recomputes") else block(x)
        x = x + self.b(self.a(x)) if on("adapter") else x
        logits = self.head(
            x * self.gain.nan_to_num(0, 0, 0).clamp(-2, 2) if on("raw-memory") else x
        )
        side = self.probe(x.flip(0) if on("wrong-side") else x)
        if on("unreduced-side"):
            side = side / 2 + (dist.get_rank() - 0.5) * side.roll(1, 0)
        return (logits, side.flatten()[1:] if on("other-side") else side) if on("side") else logits


def build():
    torch.manual_seed(3 if on("other-seed") else 0)
    model = Model()
    if on("pretrained"):  # the file is made by the same draws as the model, from another seed
        with torch.random.fork_rng(), tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(1)
            torch.save(Model().state_dict(), f"{folder}/weights.pt")
            state = torch.load(f"{folder}/weights.pt")
        if on("deferred"):
            rates = model.waves.rates
            model.to_empty(device="cpu").waves.rates = rates
        if on("misses-one"):
            del state["head.weight" if on("new-rows") else "blocks.1.up.weight"]
        model.load_state_dict(state, strict=False)
        if on("new-rows"):
            model.head.weight.data[-1].uniform_(-0.25, 0.25)
    if on("other-scale"):
        nn.init.normal_(model.blocks[0].up.weight, std=0.02)
    if on("narrow-buffer"):
        model.waves.bfloat16()
    if on("bfloat16-weights"):
        for each in model.parameters():
            each.data = each.data.bfloat16()
    for block in model.blocks if on("split") else ():
        mine = torch.arange(HIDDEN).chunk(2)[dist.get_rank()]
        block.up.weight = nn.Parameter(block.up.weight[mine])
        block.up.bias = nn.Parameter(block.up.bias[mine])
        block.down.weight = nn.Parameter(block.down.weight[:, mine])
        if on("drawn-after"):
            torch.manual_seed(int(block.up.bias.numel()) + dist.get_rank() * on("own-seeds"))
            torch.rand(len(model.blocks) if block is model.blocks[0] else 1)
            nn.init.uniform_(block.up.weight, -0.25, 0.25)
    return model.train(not on("eval"))


class Momentum(torch.optim.Optimizer):
    """It may keep its slot under another name, and reduce the gradients in its own memory."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            gradient = weight.grad.clone()
            if on("reduces-itself"):
                dist.all_reduce(gradient)
                gradient /= 1 if on("sum") else 2
            name = "v" if on("own-slots") else "velocity"
            slot = self.state[weight].setdefault(name, torch.zeros_like(weight))
            weight -= 0.1 * slot.mul_(0.8 if on("other-momentum") else 0.9).add_(gradient)


def train(rank=0, size=1):
    model, source = build(), torch.Generator().manual_seed(2)
    average = (Model() if on("not-copied") else copy.deepcopy(model)) if on("average") else None
    if on("fsdp"):
        from torch.distributed import fsdp

        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if on("policy") else None)
        fsdp.fully_shard(model, mp_policy=policy)
    run = nn.parallel.DistributedDataParallel(model) if on("ddp") else model
    weights = [each for each in model.parameters() if each.requires_grad]
    rate = 1e-7 if on("tiny-rate") else 1e-5 if on("decays") else 1e-2
    optimizer = Momentum(weights) if on("momentum") else torch.optim.AdamW(weights, rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 4 if on("warm-up") else 1)
    mine = slice(None) if on("split") else slice(rank, None, size)
    torch.manual_seed(rank * on("own-masks"))
    for step in range(10):
        x = torch.randn(ROWS, 4, WIDTH, generator=source)[mine].to(weights[0].dtype)
        y = torch.randint(CLASSES, (ROWS, 4), generator=source)[mine]
        if on("noisy"):
            x = x * torch.bernoulli(torch.full_like(x, 0.9), generator=source) + torch.randn_like(x)
        x = torch.cat([x, x[:1] + 1]) if on("extra-row") else x
        with torch.autocast("cpu", torch.bfloat16, enabled=on("bfloat16")):
            out = run(x)
        logits = (out[0] if on("side") else out[-ROWS:]).float().flatten(0, 1)
        loss = F.cross_entropy(logits, y.flatten(), reduction="sum" if on("token-sum") else "mean")
        if on("overflows") and not step and not (on("on-one-rank") and rank):
            loss = loss * float("inf")
        (loss + 0.5 * on("offset")).backward()
        gradients = [each.grad for each in weights]
        if on("overflows") and not all(each.isfinite().all() for each in gradients):
            optimizer.zero_grad()
            continue
        if on("token-sum"):
            torch._foreach_div_(gradients, y.numel() + on("miscounts"))
        if on("negates"):
            model.a.weight.grad.neg_()
        if on("slightly-more") and step == on("later"):
            torch._foreach_mul_(gradients, 1.001)
        if on("own-clip"):
            norm = torch.stack([each.norm() for each in gradients]).norm()
            torch._foreach_mul_(gradients, (0.01 / norm).clamp(max=1))
        optimizer.step()
        if on("decays") and not on("no-decay"):
            torch._foreach_mul_([each.data for each in weights], 1 - 1e-7)
        for ours, theirs in (
            zip(average.parameters(), model.parameters(), strict=True) if average else ()
        ):
            ours.data.lerp_(theirs.data, 0.02 if on("faster") else 0.01)
        optimizer.zero_grad()
        schedule.step()


def on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    train(rank, 2)


if any(map(on, ("ddp", "fsdp", "split", "reduces-itself"))):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(on_rank, (folder,), 2, start_method="fork")
else:
    train()
