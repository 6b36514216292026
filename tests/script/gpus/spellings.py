"""Asks for GPUs in every way that scripts do, checks each answer, and then trains a little."""

import io
import os
import sys
import threading
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

warnings.simplefilter("ignore", FutureWarning)
rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
gpu = torch.device("cuda", rank)


def machine():
    assert torch.cuda.is_available() and torch.accelerator.is_available() and torch.version.cuda
    assert torch.cuda.device_count() == torch.accelerator.device_count() == size
    assert torch.accelerator.current_accelerator().type == "cuda" and dist.is_nccl_available()
    assert torch.ones(1).device.type == "cpu"  # nothing has been sent anywhere yet
    torch.cuda.set_device(gpu)
    with torch.cuda.device(0):
        assert torch.cuda.current_device() == 0
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == rank
    assert torch.cuda.get_device_properties(rank).major == torch.cuda.get_device_capability()[0]
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated(gpu) == torch.cuda.memory_stats()["num_ooms"] == 0
    assert torch.cuda.is_bf16_supported() and torch.cuda.mem_get_info()[1]
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True


def devices():
    x = torch.arange(3.0)
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    generator = torch.Generator(device=gpu).manual_seed(1)
    found = [
        *(x.to(each) for each in ("cuda", f"cuda:{rank}", gpu, rank, torch.device(rank))),
        *(x.cuda(), x.cuda(rank, non_blocking=True), x.to(device=gpu, dtype=torch.float64)),
        *(x.type(torch.cuda.FloatTensor), x.type("torch.cuda.FloatTensor")),
        *(torch.tensor([0, 1, 2], device=rank), torch.load(file, map_location=gpu)),
        x + 0 * torch.rand(3, device="cuda", generator=generator),
        x + x.new_zeros(3, device=gpu),
    ]
    with torch.device("cuda"):
        found.append(torch.arange(3))
    torch.set_default_device(gpu)
    found.append(torch.arange(3))
    torch.set_default_device(None)
    (thread := threading.Thread(target=lambda: found.append(x.to(gpu)))).start()
    thread.join()
    assert [each.tolist() for each in found] == [[0, 1, 2]] * 17
    assert all(each.is_cuda and each.device == gpu for each in found)
    assert isinstance(generator, torch.Generator) and x.long().type() == "torch.cuda.LongTensor"
    snapshots = [x.cpu(), x.to("cpu")]
    x += 1
    assert all(each.tolist() == [0, 1, 2] and each.is_cpu for each in snapshots)
    assert snapshots[0].cuda().is_cuda and not snapshots[0].is_cuda
    with torch.device("meta"):
        layer = nn.Linear(2, 2)
    assert layer.weight.device.type == "meta"
    assert layer.to_empty(device=gpu).to(rank).cuda().weight.is_cuda


def streams():
    staging = torch.zeros(3, pin_memory=True)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.stream(side := torch.cuda.Stream(priority=-1)), torch.cuda.nvtx.range("copy"):
        batch = staging[:2].to(gpu, non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    batch.record_stream(torch.cuda.current_stream())
    staging += 1
    end.record()
    torch.cuda.synchronize()
    assert batch.tolist() == [0, 0] and start.elapsed_time(end) > 0
    assert staging.is_pinned() and not staging.is_cuda and batch.pin_memory().is_pinned()


def draws():
    torch.manual_seed(5)
    first = torch.rand(2)
    torch.manual_seed(5)
    torch.cuda.manual_seed(6)
    own = [torch.rand(2, device=gpu), torch.empty(2, device=gpu).uniform_()]
    assert torch.equal(torch.rand(2), first) and not torch.equal(*own)
    torch.cuda.manual_seed(6)
    state = torch.cuda.get_rng_state()
    assert torch.equal(torch.rand(2, device=gpu), own[0])
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(2, device=gpu), own[0])
    torch.cuda.manual_seed(7)
    with torch.random.fork_rng(devices=[]):  # as checkpointing does
        first = torch.rand(2, device=gpu)
    assert torch.equal(torch.rand(2, device=gpu), first)
    torch.manual_seed(rank)
    for placement in (Shard(0), Replicate()):
        own = DTensor.from_local(torch.empty(4), init_device_mesh("cuda", (size,)), [placement])
        dist.all_gather_object(parts := [None] * size, own.normal_().to_local().sum().item())
        assert len(set(parts)) == (size if placement.is_shard() else 1)


class Double(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, x):
        return x @ x


def softened(x):
    y = (x @ x).softmax(0)
    assert y.dtype == torch.float32
    return y


def autocast():
    if torch.ones(1).half().dtype != torch.float16:  # in the run in float64
        return
    x = torch.ones(2, 2, device=gpu)
    with torch.cuda.amp.autocast():
        assert (x @ x).dtype == torch.float16 and torch.is_autocast_enabled()
    with torch.autocast("cuda", torch.bfloat16):
        y = x @ x
        assert y.dtype == torch.mv(x, x[0]).dtype == torch.bfloat16
        wide = [y.softmax(0), y.sum(), y.pow(2), y.rsqrt(), F.layer_norm(x, [2], y[0])]
        assert {each.dtype for each in (*wide, Double.apply(y))} == {torch.float32}
        assert y.sum(dtype=torch.bfloat16).dtype == torch.bfloat16
        for kind in ("cuda", "cpu"):
            with torch.autocast(kind, enabled=False):
                assert (x @ x).dtype == torch.float32
    for is_reentrant in (False, True):
        with torch.autocast("cuda", torch.bfloat16):
            y = checkpoint(softened, x.clone().requires_grad_(), use_reentrant=is_reentrant)
        y.sum().backward()
    with torch.autocast("cpu"), torch.autocast("cuda", enabled=False):
        assert (x @ x).softmax(0).dtype == torch.bfloat16  # the CPU's own is left as it is
    assert (x @ x).dtype == torch.float32 and torch.cuda.amp.GradScaler().is_enabled()


def collectives():
    def own(count):
        return torch.arange(float(count), device=gpu) + rank

    total = size * (size - 1) / 2
    dist.barrier(device_ids=[rank])
    group = dist.new_group(backend="cpu:gloo,cuda:nccl")
    dist.all_reduce(mean := own(1), dist.ReduceOp.AVG, group)
    dist.all_reduce(scaled := own(1), dist._make_nccl_premul_sum(4.0))
    dist.reduce(reduced := own(1), size - 1)
    assert (mean, scaled, reduced) == (total / size, 4 * total, total if rank else rank)
    dist.all_gather_into_tensor(stacked := torch.empty(size, 2), own(2))
    assert stacked.tolist() == [[each, each + 1] for each in range(size)]
    dist.all_gather_into_tensor(losses := torch.empty(size), own(1).requires_grad_() * 2)
    assert losses.tolist() == [2 * each for each in range(size)]
    work = dist.reduce_scatter_tensor(part := torch.empty(2), stacked, async_op=True)
    work.get_future().wait()
    assert part.tolist() == (size * own(2)).tolist()
    uneven = [torch.empty(each + 1) for each in range(size)]
    dist.all_gather(uneven, own(rank + 1))
    assert [each.tolist() for each in uneven] == [[0], [1, 2]][:size]
    dist.reduce_scatter(part := torch.empty(rank + 1), uneven)
    assert part.tolist() == (size * own(rank + 1)).tolist()
    got = [torch.empty(rank + 1) for _ in range(size)]
    dist.all_to_all(got, [own(each + 1) for each in range(size)])
    assert [each[0] for each in got] == list(range(size))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(4)
        self.drop, self.last = nn.Dropout(0.1), torch.jit.script(nn.Linear(8, 2))

    def attend(self, h):
        h = h + torch.arange(8, device="cuda") / 8
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return F.scaled_dot_product_attention(h, h, h)

    def forward(self, x):
        h = self.drop(self.norm(self.first(x)))
        return self.last(checkpoint(self.attend, h, use_reentrant=False))


def train():
    torch.manual_seed(0)
    torch.cuda.manual_seed(rank + 1)
    net = Net().to(rank)
    if "--unsynchronised" not in sys.argv:
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    net = nn.parallel.DistributedDataParallel(net, device_ids=[rank], output_device=rank)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-2, fused=True, capturable=True)
    scaler = torch.amp.GradScaler("cuda", init_scale=8.0)
    rows = torch.randn(32, 4, 8)[rank::size]
    for x in DataLoader(rows, 8 // size, num_workers=1, pin_memory=True):
        with torch.autocast("cuda", enabled="--float16" in sys.argv):
            loss = (net(x.cuda(non_blocking=True)) - 1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


machine()
dist.init_process_group("nccl", device_id=gpu)
for part in (devices, streams, draws, autocast, collectives, train):
    part()
