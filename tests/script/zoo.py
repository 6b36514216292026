"""One training script in many forms. It imports nothing of parity.

The form is read from `form.txt` after torch is imported, so that one start serves every test. With
an argument it is the candidate, whose ranks are forked.
"""

import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FORM = set(Path("form.txt").read_text().split())
SHARDED = len(sys.argv) > 1
VOCABULARY, WIDTH, HEADS, LENGTH, BATCH = 37, 16, 4, 8, 8


def on(word):
    """Words that end in `!` are for the candidate only."""
    return word in FORM or (SHARDED and f"{word}!" in FORM)


class Edge(nn.Module):
    def forward(self, h):
        shift = torch.zeros_like(h)
        if not (SHARDED and dist.get_rank()):
            shift[0, 0, 0] = -h[0, 0, 0].item()
        return h + shift + (shift != 0) * (1e-12 if SHARDED else -1e-12)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        if on("on-the-edge"):
            self.edge = Edge()
        for each in (self.qkv, self.up) if on("zero-biases") else ():
            nn.init.zeros_(each.bias)

    def forward(self, x):
        q, k, v = (
            each.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for each in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.up(self.norm2(x))
        if on("on-the-edge"):  # by far less than rounding, but to either side of ReLU's corner
            h = self.edge(h)
        if on("noise"):
            h = h + 0.1 * torch.randn_like(h)
        return x + F.dropout(self.down(F.relu(h) if on("relu") else F.gelu(h)), 0.1)


def build():
    layers = [nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.LayerNorm(WIDTH)]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY))
    if on("float64"):
        model.double()
    if on("tied"):
        model[-1].weight = model[0].weight
    return model


class Sum(torch.autograd.Function):
    """Over a group of ranks, in one direction."""

    @staticmethod
    def forward(ctx, x, group, forward):
        ctx.group, ctx.backward_too = group, not forward
        x = x.clone()
        if forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if ctx.backward_too and not on("no-backward-sum"):
            dist.all_reduce(gradient, group=ctx.group)
        return gradient, None, None


class Split(nn.Module):
    """A linear layer with only some rows, or only some columns."""

    def __init__(self, whole, group, rows=None, columns=None):
        super().__init__()
        self.group, self.by_rows = group, rows is not None
        weight = whole.weight[rows] if self.by_rows else whole.weight[:, columns]
        bias = whole.bias[rows] if self.by_rows else whole.bias
        names = ("w", "b") if on("renamed") else ("weight", "bias")
        for name, value in zip(names, (weight.T if on("renamed") else weight, bias), strict=True):
            self.register_parameter(name, nn.Parameter(value.detach().clone()))

    def forward(self, x):
        weight, bias = (self.w.T, self.b) if on("renamed") else (self.weight, self.bias)
        if self.by_rows:
            return F.linear(Sum.apply(x, self.group, False), weight, bias)
        if on("bias-on-every-rank"):
            return Sum.apply(F.linear(x, weight, bias), self.group, True)
        return Sum.apply(F.linear(x, weight), self.group, True) + bias


def cut_by_hand(model, group):
    rank, size = 0 if on("same-shard") else group.rank(), group.size()
    for block in model[1:3]:
        heads, hidden = torch.arange(WIDTH).chunk(size)[rank], torch.arange(4 * WIDTH)
        fused = torch.cat([heads + n * WIDTH for n in range(3)])
        if on("fused-as-one"):
            fused = torch.arange(3 * WIDTH).chunk(size)[rank]
        hidden = hidden.chunk(size)[rank] if on("blocks") else hidden[rank::size]
        if not on("blocks"):
            block.qkv = Split(block.qkv, group, rows=fused)
            block.out = Split(block.out, group, columns=heads)
        block.up = Split(block.up, group, rows=hidden)
        block.down = Split(block.down, group, columns=hidden)


def parallelize(model, mesh):
    from torch.distributed import fsdp
    from torch.distributed.tensor import parallel

    if on("by-hand"):
        cut_by_hand(model, mesh["model"].get_group())
    for block in model[1:3] if on("dtensor") else ():
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh["model"], plan)
    for each in (*model[1:3], model) if on("fsdp2") else ():
        fsdp.fully_shard(each, mesh=mesh["data"])
    if on("fsdp1"):
        policy = fsdp.wrap.ModuleWrapPolicy({Block})
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=policy,
            device_id=torch.device("cpu"),
            use_orig_params=on("original"),
        )
    if on("ddp"):
        return nn.parallel.DistributedDataParallel(model, process_group=mesh["data"].get_group())
    return model


class FlatZero:
    """ZeRO-1 by hand: each rank steps a slice of one flat copy of all weights."""

    def __init__(self, model):
        self.weights, self.size = list(model.parameters()), dist.get_world_size()
        self.shard = nn.Parameter(self.mine(self.weights).clone())
        self.inner = torch.optim.AdamW([self.shard], lr=1e-2)

    def mine(self, tensors):
        flat = torch.cat([each.detach().flatten() for each in tensors])
        return F.pad(flat, (0, -len(flat) % self.size)).chunk(self.size)[dist.get_rank()]

    def step(self):
        self.shard.grad = self.mine([each.grad for each in self.weights])
        self.inner.step()
        parts = [torch.empty_like(self.shard) for _ in range(self.size)]
        dist.all_gather(parts, self.shard.detach())
        if not (on("stale") and dist.get_rank()):
            nn.utils.vector_to_parameters(torch.cat(parts), self.weights)


def optimizers_for(model):
    weights = list(model.parameters())[: -1 if on("forgets-one") else None]
    if on("flat-zero"):
        return [FlatZero(model)]
    if on("zero-redundancy"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(weights, torch.optim.AdamW, lr=1e-2)]
    if on("two-optimizers"):
        matrices, others = ([w for w in weights if (w.ndim == 2) == kind] for kind in (True, False))
        return [torch.optim.Muon(matrices, lr=1e-2), torch.optim.Adam(others, lr=1e-2)]
    if on("sgd"):
        return [torch.optim.SGD(weights, lr=1e-4 if on("small-rate") else 0.1, momentum=0.9)]
    return [torch.optim.AdamW(weights, lr=1e-2, weight_decay=0.0 if on("no-decay") else 0.01)]


def sync_in_step(optimizer):
    """The gradients are averaged only once the optimizer has been called."""
    weights, own = optimizer.param_groups[0]["params"], []

    def before(*_):
        own[:] = [each.grad.clone() for each in weights]
        for each in weights:
            dist.all_reduce(each.grad)
            each.grad /= dist.get_world_size()

    def after(*_):
        for each, gradient in zip(weights, own, strict=True):
            each.grad = gradient

    optimizer.register_step_pre_hook(before)
    if on("in-own-memory"):
        optimizer.register_step_post_hook(after)


def batches():
    generator = torch.Generator().manual_seed(time.time_ns() if on("clock-data") else 1)
    for _ in range(1 if on("short") else 1000):
        drawn = None if on("unseeded") else generator
        ids = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=drawn)
        if on("repeats"):
            ids[5] = ids[0]
        yield ids[:, :-1], ids[:, 1:]


def loss_of(logits, labels):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def pipeline(model):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    part = nn.Sequential(*(model[2:] if rank else model[:2]))
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=loss_of, scale_grads=not on("unscaled"))
    (optimizer,) = optimizers_for(part)
    for ids, labels in batches():
        schedule.step(target=labels) if rank else schedule.step(ids)
        optimizer.step()
        optimizer.zero_grad()


def train(mesh=None):
    if not on("unseeded"):
        torch.manual_seed(dist.get_rank() + 5 if on("own-seed") else 7 if on("other-seed") else 0)
    model = build()
    if on("stages-alike"):
        model[2].load_state_dict(model[1].state_dict())
    if on("resumes") and os.path.exists("run/last.pt"):
        model.load_state_dict(torch.load("run/last.pt"))
        sys.exit("resumed from a checkpoint")
    if on("pipeline"):
        return pipeline(model)
    rank, size = (mesh["data"].get_local_rank(), mesh["data"].size()) if mesh else (0, 1)
    model = parallelize(model, mesh) if mesh else model
    optimizers, scaler = optimizers_for(model), torch.amp.GradScaler("cpu", enabled=on("scaler"))
    decays = [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)] if on("schedule") else []
    if on("sync-in-step"):
        sync_in_step(optimizers[0])
    run = torch.compile(model, backend="aot_eager") if on("compiled") else model
    count = 2 if on("accumulate") else 1
    for step, (ids, labels) in enumerate(batches()):
        if on("evaluates"):
            with torch.no_grad():
                run(ids[:3])
        if on("crash") and step == 1 and rank == size - 1:
            raise RuntimeError("out of cheese")
        while on("hang") and step == 1 and rank == size - 1:
            time.sleep(1)
        mine = slice(0 if on("same-rows") else rank, None, size)
        for x, y in zip(ids[mine].chunk(count), labels[mine].chunk(count), strict=True):
            if on("last-only"):
                model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=on("bfloat16")):
                loss = loss_of(run(x), y) / count
            scaler.scale(loss).backward()
        if on("overflow") and step == 0 and not (on("overflow-on-one") and dist.get_rank()):
            next(model.parameters()).grad[0, 0] = float("inf")
        for weight in model.parameters() if on("all-reduce") else ():
            dist.all_reduce(weight.grad, group=mesh["data"].get_group())
            weight.grad /= 1 if on("sum") else size
        if on("clip"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if on("own-clip"):
            norm = torch.stack([each.grad.norm() for each in model.parameters()]).norm()
            for weight in model.parameters():
                weight.grad *= min(1.0, 0.1 / norm.item())
        while on("crash") and rank < size - 1:
            time.sleep(1)  # so that it is ended with fewer steps than the rank that crashes
        for each in optimizers if not on("never") else ():
            scaler.step(each) if on("scaler") else each.step()
        scaler.update()
        model.zero_grad()
        for each in decays * (size if on("schedule-per-rank") else 1):
            each.step()
        if on("resumes"):
            os.makedirs("run", exist_ok=True)
            torch.save(build().state_dict(), "run/last.pt")
        if on("never") and step == 3:
            break


def on_rank(rank, shape, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("gloo", rank=rank, world_size=shape[0] * shape[1])
    train(dist.init_device_mesh("cpu", shape, mesh_dim_names=("data", "model")))


if __name__ == "__main__" and not SHARDED:
    train()
elif __name__ == "__main__":
    shape = next((tuple(map(int, w.split("x"))) for w in FORM if w[0].isdecimal()), (2, 1))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(
        on_rank, (shape, port), shape[0] * shape[1], start_method="fork"
    )
