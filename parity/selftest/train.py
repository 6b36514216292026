"""The training script that `parity script` judges: `python train.py FILE [sharded]`.

FILE names a case and its fault, as JSON. It is read after torch is imported, so one start serves
every job. With `sharded` this is the candidate, which starts its own ranks.
"""

import json
import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.functional import mse_loss

from parity.selftest import cases, language, loader
from parity.selftest.faults import OTHER_RUNS
from parity.subjects.torch.hooks import Hooks, call, read_hooks
from parity.subjects.torch.stepping import Stepper


def train(job: dict[str, Any], mesh: DeviceMesh | None = None) -> None:
    torch.manual_seed(job["seed"])
    if job["case"] == "loader":
        return loader.train(job["fault"] if mesh else "")
    if "resumed" in sys.argv[2:]:
        return language.resumed(job["fault"], Path("saved.pt"))
    if job["case"] in OTHER_RUNS:
        is_shared = job["case"] == "rollout"  # both sides have that fault
        return getattr(language, job["case"])(job["fault"] if mesh or is_shared else "")
    subject = getattr(cases, job["case"])(job["fault"])
    inputs, hooks = [torch.as_tensor(each) for each in subject.inputs], Hooks()
    target = torch.randn_like(inputs[0]) if subject.target is None else subject.target
    target = torch.as_tensor(target)
    if mesh:
        *inputs, target = (own_block(each, mesh, subject) for each in (*inputs, target))
        hooks = read_hooks(subject.hooks)
        # The whole model is let go, or the judge would take this rank to hold other ranks' layers.
        subject = replace(subject, module=subject.parallelize(subject.module, mesh))
    model = subject.module
    make_optimizer = hooks.optimizer or subject.optimizer or (lambda p: torch.optim.SGD(p, 0.5))
    optimizer = call(make_optimizer, parameters=list(model.parameters()), module=model)
    stepper = Stepper(optimizer, subject.scheduler)
    loss_of = hooks.loss or subject.loss or mse_loss
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=job["dtype"] == "mixed_bfloat16")

    for _ in range(8):
        with autocast:
            if hooks.train_step:
                hooks.train_step(model, optimizer, inputs, target)
                continue
            loss = call(loss_of, output=model(*inputs), target=target, module=model, mesh=mesh)
        loss.backward()
        if hooks.finish_gradients:
            hooks.finish_gradients(model)
        stepper.take(hooks.step or subject.step, model, mesh)


def own_block(whole: torch.Tensor, mesh: DeviceMesh, subject: Any) -> torch.Tensor:
    for axis, dim in (subject.shard_inputs or {"data": 0}).items():
        if axis in (mesh.mesh_dim_names or ()):
            whole = whole.tensor_split(mesh[axis].size(), dim)[mesh.get_local_rank(axis)]
    return whole.contiguous()


def on_rank(rank: int, size: int, job: dict[str, Any], folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    axes = job["mesh"]
    train(job, init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes)))


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    if "sharded" in sys.argv[2:]:
        size = math.prod(job["mesh"].values())
        method = "fork" if sys.platform == "linux" else "spawn"
        with tempfile.TemporaryDirectory() as folder:
            arguments = (size, job, folder)
            torch.multiprocessing.start_processes(on_rank, arguments, size, start_method=method)
    else:
        train(job)
