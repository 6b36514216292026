"""On a rank: matches the sharded module's submodules and tensors to the reference's, by name."""

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.wording import listed
from parity.frameworks.torch.groups import from_every_rank
from parity.subjects.torch.survey import Survey

T = TypeVar("T")


class Matched:
    def __init__(self, module: nn.Module, survey: Survey) -> None:
        """A collective."""
        self._module, self._survey = module, survey
        known = [*survey.parameters, *survey.aliases, *survey.calls]
        self._parts = {part for name in known for part in name.split(".")}
        self._prefix = ""
        self._prefix = self._common_prefix()
        self.holders = self._match()
        """For each parameter's name, the ranks that have a part or a copy of it."""

    def modules(self) -> dict[str, nn.Module]:
        return self._named(self._module.named_modules())

    def buffers(self) -> dict[Key, Tensor]:
        found = self._named(self._module.named_buffers(remove_duplicate=False))
        return {key: found[name] for name, key in self._survey.buffers.items() if name in found}

    def parameters(self) -> dict[Key, Tensor]:
        return {self._survey.parameters[name]: each for name, each in self.by_name().items()}

    def by_name(self) -> dict[str, Tensor]:
        """The parameters, read afresh, since loading may replace them."""
        found = self._all_parameters()
        for alias, name in self._survey.aliases.items():
            if alias in found:
                found.setdefault(name, found[alias])
        return {name: found[name] for name in self._survey.parameters if name in found}

    def untied(self) -> list[str]:
        """The parameters that are another one in the reference, and their own here."""
        found, first = self._all_parameters(), self.by_name()
        aliases = self._survey.aliases.items()
        return [
            alias for alias, name in aliases if alias in found and found[alias] is not first[name]
        ]

    def _match(self) -> dict[str, list[int]]:
        survey = self._survey
        extra = [
            name
            for name in self._all_parameters()
            if name not in survey.parameters and name not in survey.aliases
        ]
        mine = {name: each.requires_grad for name, each in self.by_name().items()}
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

    def _all_parameters(self) -> dict[str, Tensor]:
        return self._named(self._module.named_parameters(remove_duplicate=False))

    def _named(self, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
        """Without the levels that wrappers add, as `torch.compile` and checkpointing do."""
        found: dict[str, T] = {}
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
