"""On a rank: the outputs of the sharded module's layers, where their layout is known."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial

from parity.backends.torch import to_numpy
from parity.torch_modules.passes import watching, whole
from parity.torch_modules.shards import from_every_rank
from parity.torch_modules.survey import Survey
from parity.trace import Key, Trace

LOCAL_SHARD = "it is a plain local shard, whose layout is unknown"


def capture(
    modules: Mapping[str, Any], forward: Callable[[], Any], survey: Survey, dtype: str
) -> tuple[Trace, dict[str, str]]:
    """The whole outputs, and the reason for each one that is left out."""
    early: dict[str, Any] = {}
    late: dict[str, Any] = {}

    def see_early(name: str, tensor: Any) -> None:
        # parallelize_module's own hook is about to strip this tensor of its layout.
        if isinstance(tensor, DTensor) and not any(p.is_partial() for p in tensor.placements):
            early[name] = tensor.detach().clone()

    def see(name: str, tensor: Any) -> None:
        if name in survey.layers:
            late[name] = tensor.detach().clone() if _readable(tensor) else None

    with watching(modules, see_early, first=True), watching(modules, see) as calls:
        forward()

    reasons = {}
    for name, shape in survey.layers.items():
        layer, tensor = Key("forward", name).layer, late.get(name)
        if name not in late:
            reasons[name] = "no module of that name returns it"
        elif calls[layer] != survey.calls[layer]:
            reasons[name] = "its module is not called as many times as the reference's"
        elif tensor is None:
            reasons[name] = "it is a masked partial sum, which can be reduced only once"
        elif tensor.shape != shape and not isinstance(tensor, DTensor):
            if name in early and early[name].shape == shape:
                late[name] = early[name]
            else:
                reasons[name] = LOCAL_SHARD
        elif tensor.shape != shape and _miscounted(tensor):
            reasons[name] = LOCAL_SHARD
    left_out = {name: why for each in from_every_rank(reasons) for name, why in each.items()}

    trace: Trace = {}
    for name in survey.layers:
        if name not in left_out:
            tensor = whole(late[name])
            if name in survey.narrow and dtype.startswith("mixed_"):
                # Under autocast, adding a float32 bias by hand widens a layer's output.
                tensor = tensor.to(getattr(torch, dtype.removeprefix("mixed_")))
            trace[Key("forward", name)] = to_numpy(tensor)
    return trace, left_out


def _readable(tensor: Any) -> bool:
    placements = tensor.placements if isinstance(tensor, DTensor) else ()
    return all(type(each) is Partial for each in placements if each.is_partial())


def _miscounted(tensor: Any) -> bool:
    """`DTensor.from_local` takes shards to be even, so a split one's shape may be a guess."""
    return any(each.is_shard() for each in tensor.placements)
