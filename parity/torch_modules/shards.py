"""On a rank: matches the sharded module's tensors to the reference's, and makes them whole."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from parity.backends.torch import from_numpy, to_numpy
from parity.errors import CaseError
from parity.judge.verdict import listed
from parity.spill import stored
from parity.torch_modules.survey import Shape, Survey


def from_every_rank(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def weight_of(name: str) -> str:
    return name.partition(":")[0]


class Shards:
    """Every method that returns arrays is a collective."""

    def __init__(self, module: Any, survey: Survey, gather: Callable[..., Any] | None) -> None:
        self._module, self._survey, self._gather = module, survey, gather
        known = [*survey.parameters, *survey.aliases, *survey.calls]
        self._parts = {part for name in known for part in name.split(".")}
        self._prefix = ""
        self._prefix = self._common_prefix()
        self.holders = self._match()
        """For each parameter, the ranks that have a part or a copy of it."""

    def modules(self) -> dict[str, Any]:
        return self._named(self._module.named_modules())

    def buffers(self) -> dict[str, Any]:
        found = self._named(self._module.named_buffers(remove_duplicate=False))
        return {name: found[name] for name in self._survey.buffers if name in found}

    def parameters(self) -> dict[str, Any]:
        """Read afresh, since loading may replace them."""
        found = self._all_parameters()
        for alias, name in self._survey.aliases.items():
            if alias in found:
                found.setdefault(name, found[alias])
        return {name: found[name] for name in self._survey.parameters if name in found}

    def untied(self) -> dict[str, Any]:
        """The parameters that are another one in the reference, and their own here."""
        found, first = self._all_parameters(), self.parameters()
        return {
            alias: found[alias]
            for alias, name in self._survey.aliases.items()
            if alias in found and found[alias] is not first[name]
        }

    def holds(self, name: str) -> bool:
        return dist.get_rank() in self._ranks(name)

    def whole(self, tensors: Mapping[str, Any]) -> dict[str, np.ndarray | None]:
        """Weights, gradients or slots. A copy stays this rank's own; None is missing on a rank.

        A name that no rank has a tensor for is absent.
        """
        mine = {name: _layout(each) for name, each in tensors.items() if each is not None}
        layouts = from_every_rank(mine)
        plain: dict[str, Any] = {}
        # The shape to gather each to, or None for copies that only some ranks hold.
        exchanged: dict[str, Shape | None] = {}
        for name in dict.fromkeys(name for each in layouts for name in each):
            kinds = [layouts[rank].get(name) for rank in self._ranks(name)]
            if None in kinds:
                plain[name] = None
                continue
            shape = self._survey.shape_of(name, len(kinds[0]))
            copies = shape is None or set(kinds) == {shape}
            if set(kinds) == {"DTensor"} or (copies and len(kinds) == len(layouts)):
                plain[name] = tensors[name]
            else:
                exchanged[name] = None if copies else shape
        arrays = stored((n, None if each is None else to_numpy(each)) for n, each in plain.items())
        if exchanged:
            sent = {name: to_numpy(tensors[name]) for name in exchanged if self.holds(name)}
            received = from_every_rank(sent)
            for name, shape in exchanged.items():
                parts = [received[rank][name] for rank in self._ranks(name)]
                own = sent.get(name, parts[0])
                arrays[name] = own if shape is None else self._joined(name, parts, shape)
        return arrays

    def _joined(self, name: str, parts: list[np.ndarray], shape: Shape) -> np.ndarray:
        held = f"the ranks hold {[each.shape for each in parts]} and the reference {shape}"
        is_slot = ":" in name
        if self._gather is None:
            if is_slot:
                return parts[0]  # it fails on its shape
            raise CaseError(
                f"can't match {name}: it is not a DTensor, and {held}. "
                "Give hooks= a gather(name, shards)"
            )
        try:
            joined = _gathered(self._gather, weight_of(name), parts)
        except Exception as error:
            if is_slot:
                return parts[0]
            raise CaseError(f"can't match {name}: gather raised {error!r}; {held}") from error
        if isinstance(joined, torch.Tensor):
            joined = to_numpy(joined)
        if isinstance(joined, np.ndarray) and joined.shape == shape:
            return joined
        if is_slot:
            return parts[0]
        found = f"shape {joined.shape}" if isinstance(joined, np.ndarray) else repr(joined)
        raise CaseError(f"can't match {name}: gather returned {found}; {held}")

    def _ranks(self, name: str) -> list[int]:
        return self.holders.get(weight_of(name)) or list(range(dist.get_world_size()))

    def _match(self) -> dict[str, list[int]]:
        survey = self._survey
        extra = [
            name
            for name in self._all_parameters()
            if name not in survey.parameters and name not in survey.aliases
        ]
        mine = {name: each.requires_grad for name, each in self.parameters().items()}
        ranks, extras = zip(*from_every_rank((mine, extra)), strict=True)
        missing = [name for name in survey.parameters if all(name not in each for each in ranks)]
        extra = list(dict.fromkeys(name for each in extras for name in each))
        if missing or extra:
            lacks = [f"the sharded module has no {listed(missing)}"] if missing else []
            lacks += [f"the reference has no {listed(extra)}"] if extra else []
            raise CaseError(f"parameters are matched by name, but {', and '.join(lacks)}")
        return {
            name: [rank for rank, each in enumerate(ranks) if each.get(name)]
            or [rank for rank, each in enumerate(ranks) if name in each]
            for name in survey.parameters
        }

    def _all_parameters(self) -> dict[str, Any]:
        return self._named(self._module.named_parameters(remove_duplicate=False))

    def _named(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Without the levels that wrappers add, as `torch.compile` and checkpointing do."""
        found: dict[str, Any] = {}
        for name, value in pairs:
            parts = [p for p in name.split(".") if p in self._parts or not p.startswith("_")]
            found.setdefault(".".join(parts).removeprefix(self._prefix), value)
        return found

    def _common_prefix(self) -> str:
        """Such as the `module.` of `DistributedDataParallel`."""
        names, prefix = list(self._all_parameters()), ""
        while names and not any(name in self._survey.parameters for name in names):
            head = names[0].partition(".")[0] + "."
            if not all(name.startswith(head) for name in names):
                return ""
            names, prefix = [name.removeprefix(head) for name in names], prefix + head
        return prefix


def _gathered(gather: Callable[..., Any], name: str, parts: list[np.ndarray]) -> Any:
    try:
        return gather(name, [from_numpy(each) for each in parts])
    except (AttributeError, TypeError) as error:
        with contextlib.suppress(Exception):
            return gather(name, parts)  # it may be written for NumPy
        raise error


def _layout(tensor: Any) -> Shape | str:
    return "DTensor" if isinstance(tensor, DTensor) else tuple(tensor.shape)
