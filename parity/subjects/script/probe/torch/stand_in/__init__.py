"""Gives a process its devices: real GPUs, none, or stand-ins that compute on the CPU."""

import os
import sys
from typing import Any

import torch

from parity.subjects.script.probe.process import Process
from parity.subjects.script.probe.torch.stand_in import (
    autocast_private,
    batch_norm,
    callers,
    cuda,
    distributed,
    dtensor_private,
    flash,
    tensors,
    torch_private,
)
from parity.subjects.script.probe.torch.stand_in.draws import Draws
from parity.subjects.script.probe.torch.stand_in.machine import VISIBLE, Machine, local_ranks
from parity.subjects.script.probe.torch.stand_in.patching import Function, around


def install(process: Process) -> None:
    """Once torch is imported, in the process that will run the script."""
    device = process.orders.device
    if device in ("auto", "cuda") and torch.cuda.device_count():
        if process.orders.supervisor:
            _count_fewer(process)
        return
    if device == "cuda":
        _ = process.writer("torch", None)
        process.finish(f"--device cuda was given, and its torch {torch.__version__} finds no GPU")
        process.stop()
    around(torch.backends.mps, "is_available", lambda plain: False)
    if device == "cpu":
        os.environ[VISIBLE] = ""
        process.mark("hidden-gpus")
        return
    process.mark("stand-in")
    # By default transformers fetches GPU kernels for a model that it has loaded onto a GPU.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    machine = Machine(process.orders, process.stood_in)
    (draws := Draws(machine)).install()
    cuda.install(machine, lambda: process.mark("counted"))
    torch_private.install()
    autocast_private.install(machine)
    distributed.install(machine)
    dtensor_private.install(machine, draws)
    batch_norm.install(machine)
    flash.install(machine)
    around(torch.optim.Optimizer, "add_param_group", _not_capturable)
    tensors.install(machine, draws)


def _count_fewer(process: Process) -> None:
    """Real GPUs stay as they are, but a reference that takes all it counts must count its own."""

    def fewer(plain: Function) -> Function:
        def device_count() -> int:
            caller, orders = sys._getframe(1), process.orders
            if callers.is_the_script(caller):
                process.mark("counted")
            if orders.reference and callers.sees_gpus(caller):
                return min(plain(), cuda.at_most_for(caller, max(orders.gpus, local_ranks())))
            return cuda.at_most_for(caller, plain())

        return device_count

    for module in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
        module.device_count = fewer(module.device_count)


def _not_capturable(plain: Function, optimizer: Any, param_group: dict[str, Any]) -> None:
    """That option is for CUDA graphs, and the CPU refuses it."""
    plain(optimizer, param_group)
    if param_group.get("capturable"):
        param_group["capturable"] = False
