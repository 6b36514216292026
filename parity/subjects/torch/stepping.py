"""An optimizer's steps, with the schedule of its settings."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.subjects.torch.hooks import asks_for, call

Groups = list[dict[str, Any]]
"""The settings of each parameter group, such as its rate."""


class Stepper:
    def __init__(self, optimizer: Optimizer, scheduler: Callable[..., Any] | None) -> None:
        self.optimizer, self.taken = optimizer, 0
        self.scheduler = call(scheduler, optimizer=optimizer) if scheduler else None
        if isinstance(self.scheduler, ReduceLROnPlateau):
            raise CaseError("a schedule must depend on the step alone, and not on a metric")
        if scheduler and not hasattr(self.scheduler, "step"):
            raise CaseError(f"scheduler= returned {type(self.scheduler).__name__}, not a scheduler")

    def take(
        self, step: Callable[..., object] | None, module: nn.Module, mesh: DeviceMesh | None = None
    ) -> None:
        if step:
            call(step, module=module, optimizer=self.optimizer, mesh=mesh, scheduler=self.scheduler)
        else:
            self.optimizer.step()
        self.taken_by(step)
        module.zero_grad()

    def taken_by(self, step: Callable[..., object] | None) -> None:
        """Code that asks for the scheduler steps it too."""
        self.taken += 1
        if self.scheduler is not None and not asks_for(step, "scheduler"):
            self.scheduler.step()

    def skip_to(self, taken: int) -> None:
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            while self.taken < taken:
                self.taken_by(None)

    def schedule_state(
        self, parameters: Mapping[Key, torch.Tensor], every_weight: bool = False
    ) -> dict[Key, np.ndarray]:
        """The scheduler's position and rates. A group's rate is named after its first weight."""
        if self.scheduler is None:
            return {}
        found = {}
        if isinstance(position := getattr(self.scheduler, "last_epoch", None), int):
            found[_key("last_epoch")] = np.asarray(position)
        for group in self.optimizer.param_groups:
            members = {id(each) for each in group["params"]}
            weights = [key for key, each in parameters.items() if id(each) in members]
            for key in weights if every_weight else weights[:1]:
                found[_key(f"rate of {key.name}")] = np.asarray(float(group["lr"]), np.float32)
        return found


def groups_of(optimizer: Optimizer) -> Groups:
    return [
        {
            name: copy.deepcopy(v)
            for name, v in group.items()
            if name not in ("params", "param_names")
        }
        for group in getattr(optimizer, "param_groups", ())
    ]


def set_groups(optimizer: Optimizer, settings: Groups) -> None:
    for group, own in zip(optimizer.param_groups, copy.deepcopy(settings), strict=True):
        group.update(own)


@contextlib.contextmanager
def intercepted(
    optimizer: Optimizer, instead: Callable[[Callable[[], Any]], Any]
) -> Iterator[None]:
    """A call of the optimizer's `step` goes to `instead`, which is handed the call to make."""
    real, own, active = optimizer.step, "step" in vars(optimizer), True

    @functools.wraps(real)  # a scheduler looks for its mark
    def step(_: object, *args: Any, **kwargs: Any) -> Any:
        asked = functools.partial(real, *args, **kwargs)
        return instead(asked) if active else asked()

    vars(optimizer)["step"] = ours = MethodType(step, optimizer)
    try:
        yield
    finally:
        active = False
        if optimizer.step is ours:  # else a scheduler has wrapped it meanwhile
            del vars(optimizer)["step"]
            vars(optimizer).update({"step": real} if own else {})


def _key(name: str) -> Key:
    return Key("state", f"scheduler:{name}", "scheduler", "slot", part=name)
