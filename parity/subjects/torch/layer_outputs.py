"""On a rank: the outputs of the sharded module's layers, where their layout is known."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial

from parity.core.blocks import Blocks, Layout
from parity.core.keys import Key
from parity.core.pieces import Piece
from parity.frameworks.torch.dtensors import has_its_shape, index_of
from parity.frameworks.torch.groups import from_every_rank
from parity.frameworks.torch.tensors import pieces
from parity.subjects.torch.nesting import tensors_in
from parity.subjects.torch.passes import Settings, hooked
from parity.subjects.torch.splitting import NO_BATCH_DIMENSION
from parity.subjects.torch.survey import Survey

LOCAL_SHARD = "it is a plain local shard, whose layout is unknown"
_ABSENT = "no module of that name returns it"

Call = dict[str, list[torch.Tensor | None]]
"""For each part of what a module returned: the tensor, then the DTensor that it was made from."""


class Recording:
    """Every call of some of the sharded module's submodules."""

    def __init__(self, survey: Survey, blocks: Blocks, settings: Settings) -> None:
        self._survey, self._blocks, self._settings = survey, blocks, settings
        self._calls: dict[str, list[Call]] = {}

    @contextlib.contextmanager
    def of(self, modules: Mapping[str, nn.Module], root: nn.Module | None = None) -> Iterator[None]:
        early: dict[str, dict[str, torch.Tensor]] = {}

        def see_early(label: str, output: object) -> None:
            # parallelize_module's own hook is about to strip this tensor of its layout.
            early[label] = {
                part: each.detach().clone()
                for part, each in tensors_in(output, "").items()
                if isinstance(each, DTensor) and not any(p.is_partial() for p in each.placements)
            }

        def see(label: str, output: object) -> None:
            before = early.pop(label, {})
            call = {
                part: [each.detach().clone() if _readable(each) else None, before.get(part)]
                for part, each in tensors_in(output, "").items()
            }
            self._calls.setdefault(label, []).append(call)

        with (
            hooked(modules, see_early, first=True),
            hooked(modules, see),
            hooked({"root": root} if root else {}, lambda _, output: see("output", output)),
        ):
            yield

    def trace(
        self, keys: Sequence[Key], micro_batches: int | None
    ) -> tuple[dict[Key, list[Piece]], dict[Key, str]]:
        """This rank's pieces, and the reason for each tensor that is left out. A collective.

        With no number of micro-batches, it is read from each tensor's shape.
        """
        found = {key: self._pieces(key, micro_batches) for key in keys}
        reasons = {key: each for key, each in found.items() if isinstance(each, str)}
        everyone = from_every_rank((self._blocks.term(), reasons))
        left_out = {}
        for key in keys:
            # A rank may lack a layer, as long as another with the same block of the batch has it.
            have = {block for block, own in everyone if key not in own}
            why = [
                own[key]
                for b, own in everyone
                if key in own and (own[key] != _ABSENT or b not in have)
            ]
            if why:
                left_out[key] = next((each for each in why if each != _ABSENT), _ABSENT)
        trace = {k: [] if isinstance(v, str) else v for k, v in found.items() if k not in left_out}
        return trace, left_out

    def _pieces(self, key: Key, micro_batches: int | None) -> list[Piece] | str:
        survey, calls = self._survey, self._calls.get(key.layer, [])
        usual = survey.calls.get(key.layer, 1)
        number = survey.call_of.get(key, 1) - 1
        if not any(key.part in each for each in calls):
            return _ABSENT
        if micro_batches:
            counts = [micro_batches] if len(calls) == micro_batches * usual else []
        else:  # a pipeline's first calls may only be for finding shapes
            counts = list(range(1, len(calls) // usual + 1))
        why = "its module is not called as many times as the reference's"
        for count in counts:
            own = [each.get(key.part) for each in calls[-count * usual :][number::usual]]
            found: list[Piece] = []
            for blocks, options in zip(self._blocks.micro_batches(count), own, strict=False):
                if isinstance(chosen := self._chosen(key, options, blocks, not micro_batches), str):
                    why, found = chosen, []
                    break
                found += placed(
                    key, as_in_reference(key, chosen, survey, self._settings), survey, blocks
                )
            if found:
                return found
        return why

    def _chosen(
        self, key: Key, options: Sequence[torch.Tensor | None] | None, blocks: Blocks, guess: bool
    ) -> torch.Tensor | str:
        if options is None:
            return _ABSENT
        if (tensor := options[0]) is None:
            return "it is a masked partial sum, which can be reduced only once"
        if self._survey.splits and key not in self._survey.layouts:
            return NO_BATCH_DIMENSION
        for each in [tensor] if isinstance(tensor, DTensor) else options:
            if each is not None and fit(key, each, self._survey, blocks) is not None:
                return each
        # A DTensor that no rank has cut knows its shape, so another one is a fault.
        uncut = isinstance(tensor, DTensor) and index_of(tensor) is None
        return tensor if uncut and not guess else LOCAL_SHARD


def as_in_reference(
    key: Key, tensor: torch.Tensor, survey: Survey, settings: Settings
) -> torch.Tensor:
    """In the reference's dtype, where another is no fault.

    Under autocast, adding a float32 bias by hand widens a layer's output. A policy of the module's
    own casts at other places than autocast does.
    """
    if not tensor.is_floating_point() or not settings.dtype.startswith("mixed_"):
        return tensor
    if key in survey.narrow and (key.role == "layer" or settings.policy):
        return tensor.to(getattr(torch, settings.dtype.removeprefix("mixed_")))
    return tensor.float() if settings.policy and tensor.itemsize < 4 else tensor


def fit(key: Key, tensor: torch.Tensor, survey: Survey, blocks: Blocks) -> Layout | None:
    """How this rank's tensor lies in the reference's; None if its shape fits nowhere."""
    if key not in survey.shapes or (isinstance(tensor, DTensor) and not has_its_shape(tensor)):
        return None
    return blocks.matching(tuple(tensor.shape), survey.shapes[key], survey.layouts.get(key, ()))


def placed(key: Key, tensor: torch.Tensor, survey: Survey, blocks: Blocks) -> list[Piece]:
    if (layout := fit(key, tensor, survey, blocks)) is None:
        return pieces(tensor)  # it fails on its shape
    return [blocks.placed(each, survey.shapes[key], layout) for each in pieces(tensor)]


def _readable(tensor: torch.Tensor) -> bool:
    placements = tensor.placements if isinstance(tensor, DTensor) else ()
    return all(type(each) is Partial for each in placements if each.is_partial())
