"""`python resumable.py [first|second]`. form.txt has its habits, and faults end with `!`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

form, role = Path("form.txt").read_text().split(), "".join(sys.argv[1:])
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 18), nn.GELU(), nn.Dropout(0.1), nn.Linear(18, 3))
model.register_buffer("seen", torch.zeros(()))
if "idle-table" in form:
    model[1].table = nn.Parameter(torch.randn(400_000))
data = torch.randn(8, 8, 10)
if size > 1:
    dist.init_process_group("gloo")
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (size,)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3, enabled="scaler" in form)
schedule, start = torch.optim.lr_scheduler.StepLR(optimizer, 7), 0

if role == "second" and size > 1:
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load({"model": state["model"]} if "no-moments!" in form else state, checkpoint_id="out")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    start = schedule.last_epoch = 3
elif role == "second":
    assert not Path("out/stale").exists()
    state = torch.load(Path("out/latest").read_text())
    if "one-weight!" in form:
        del state["model"]["3.bias"]
    if "no-buffer!" in form:
        del state["model"]["seen"]
    model.load_state_dict(state["model"], strict=False)
    if "no-moments!" not in form:
        optimizer.load_state_dict(state["optimizer"])
    if "no-scaler!" not in form:
        scaler.load_state_dict(state["scaler"])
    if "no-schedule!" not in form:
        schedule.load_state_dict(state["schedule"])
    if "no-stream" not in form:
        torch.set_rng_state(state["stream"])
    start = state["step"]

for step, x in enumerate(data[start:, rank::size], start + 1):
    loss = nn.functional.mse_loss(model(x), x[:, :3]) * (1 + ("early!" in form and role == "first"))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    optimizer.zero_grad()
    model.seen += 1
    if role == "first" and step == 3:
        if size > 1:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id="out")
            break
        parts = {"model": model, "optimizer": optimizer, "scaler": scaler, "schedule": schedule}
        state = {name: each.state_dict() for name, each in parts.items()}
        Path("out").mkdir(exist_ok=True)
        torch.save(state | {"step": step, "stream": torch.get_rng_state()}, "out/state.pt")
        Path("out/latest").write_text(str(Path("out/state.pt").resolve()))
        Path("out/stale").unlink(missing_ok=True)
        if "crash!" in form:
            raise OSError("it ends badly")
        if "goes-on" not in form:
            model.half()
            break
if size > 1:
    dist.destroy_process_group()
