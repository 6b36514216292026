"""On a rank: the outputs of the sharded module's layers, where their layout is known."""

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial

from parity.core.blocks import Blocks, Layout
from parity.core.keys import Key
from parity.core.pieces import Piece
from parity.frameworks.torch.dtensors import index_of
from parity.frameworks.torch.groups import from_every_rank
from parity.frameworks.torch.tensors import pieces
from parity.subjects.torch.passes import watching
from parity.subjects.torch.splitting import NO_BATCH_DIMENSION
from parity.subjects.torch.survey import Survey

LOCAL_SHARD = "it is a plain local shard, whose layout is unknown"


def capture(
    modules: Mapping[str, nn.Module],
    forward: Callable[[], object],
    survey: Survey,
    blocks: Blocks,
    dtype: str,
) -> tuple[dict[Key, list[Piece]], dict[Key, str]]:
    """This rank's pieces, and the reason for each output that is left out."""
    early: dict[Key, torch.Tensor] = {}
    late: dict[Key, torch.Tensor | None] = {}

    def see_early(key: Key, tensor: torch.Tensor) -> None:
        # parallelize_module's own hook is about to strip this tensor of its layout.
        if isinstance(tensor, DTensor) and not any(p.is_partial() for p in tensor.placements):
            early[key] = tensor.detach().clone()

    def see(key: Key, tensor: torch.Tensor) -> None:
        if key in survey.shapes:
            late[key] = tensor.detach().clone() if _readable(tensor) else None

    with watching(modules, see_early, first=True), watching(modules, see) as calls:
        forward()

    reasons, chosen = {}, {}
    for key in survey.with_role("layer"):
        tensor = late.get(key)
        if key not in late:
            reasons[key] = "no module of that name returns it"
        elif calls[key.layer] != survey.calls[key.layer]:
            reasons[key] = "its module is not called as many times as the reference's"
        elif tensor is None:
            reasons[key] = "it is a masked partial sum, which can be reduced only once"
        elif survey.splits and key not in survey.layouts:
            reasons[key] = NO_BATCH_DIMENSION
        else:
            options = [tensor] if isinstance(tensor, DTensor) else [tensor, early.get(key)]
            fitting = [
                t for t in options if t is not None and fit(key, t, survey, blocks) is not None
            ]
            # A DTensor that no rank has cut knows its shape, so another one is a fault.
            if fitting or (isinstance(tensor, DTensor) and index_of(tensor) is None):
                chosen[key] = fitting[0] if fitting else tensor
            else:
                reasons[key] = LOCAL_SHARD
    left_out = {key: why for each in from_every_rank(reasons) for key, why in each.items()}

    trace = {}
    for key, tensor in chosen.items():
        if key not in left_out:
            if key in survey.narrow and dtype.startswith("mixed_"):
                # Under autocast, adding a float32 bias by hand widens a layer's output.
                tensor = tensor.to(getattr(torch, dtype.removeprefix("mixed_")))
            trace[key] = placed(key, tensor, survey, blocks)
    return trace, left_out


def fit(key: Key, tensor: torch.Tensor, survey: Survey, blocks: Blocks) -> Layout | None:
    """How this rank's tensor lies in the reference's; None if its shape fits nowhere."""
    if key not in survey.shapes:
        return None
    # `DTensor.from_local` takes shards to be even, so a split one's shape may be a guess.
    index = index_of(tensor) if isinstance(tensor, DTensor) else None
    if index and tuple(map(len, index)) != tuple(tensor.to_local().shape):
        return None
    return blocks.matching(tuple(tensor.shape), survey.shapes[key], survey.layouts.get(key, ()))


def placed(key: Key, tensor: torch.Tensor, survey: Survey, blocks: Blocks) -> list[Piece]:
    if (layout := fit(key, tensor, survey, blocks)) is None:
        return pieces(tensor)  # it fails on its shape
    return [blocks.placed(each, survey.shapes[key], layout) for each in pieces(tensor)]


def _readable(tensor: torch.Tensor) -> bool:
    placements = tensor.placements if isinstance(tensor, DTensor) else ()
    return all(type(each) is Partial for each in placements if each.is_partial())
