"""On a rank: matches the sharded module's submodules and tensors to the reference's, by name."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

from torch import Tensor, nn

from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.wording import listed
from parity.frameworks.torch.fsdp_private import flat_runs
from parity.frameworks.torch.groups import from_every_rank
from parity.frameworks.torch.tensors import local
from parity.subjects.torch.survey import Survey

T = TypeVar("T")


class Matched:
    def __init__(
        self, module: nn.Module, survey: Survey, rename: Callable[[str], object] | None = None
    ) -> None:
        """A collective."""
        self._module, self._survey, self._rename = module, survey, rename
        known = [*survey.parameters, *survey.aliases, *survey.calls]
        self._parts = {part for name in known for part in name.split(".")}
        self._flat = dict(flat_runs(module))
        self._prefix = self._common_prefix()
        self.flat = self._named(self._flat.items())
        """The parameters that FSDP1 has flattened."""
        self.holders = self._match()
        """For each parameter's name, the ranks that have a part or a copy of it."""

    def name_of(self, path: str) -> str:
        """The reference's name for a submodule, a buffer or an entry of the `state_dict`."""
        name = self._unwrapped(path).removeprefix(self._prefix)
        with contextlib.suppress(Exception):  # `rename` may be written for parameters alone
            return self._renamed(name)
        return name

    def own(self, key: Key, tensor: Tensor) -> Tensor:
        """This rank's part of a weight, gradient or slot, sharing its memory."""
        run = self.flat.get(key.weight or key.name)
        return run.of(tensor) if run and tensor.ndim else local(tensor.detach())

    def shares(self) -> dict[str, Literal["all", "some", "none"]]:
        """How much of each of the reference's submodules its namesake here has, by parameters."""
        wanted, held = (
            _under_each_module(self._survey.parameters),
            _under_each_module(self.by_name()),
        )
        found: dict[str, Literal["all", "some", "none"]] = {}
        for name, module in self.modules().items():
            stands_in = isinstance(module, nn.Identity) and held != wanted
            whole = held[name] == wanted[name] and not stands_in
            found[name] = "all" if whole else "some" if held[name] else "none"
        return found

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
        mine = {
            name: each.requires_grad
            for name, each in self.by_name().items()
            if name not in self.flat or self.flat[name].count
        }
        ranks, extras = zip(*from_every_rank((mine, extra)), strict=True)
        missing = [name for name in survey.parameters if all(name not in each for each in ranks)]
        extra = list(dict.fromkeys(name for each in extras for name in each))
        if missing or extra:
            lacks = [f"the sharded module has no {listed(missing)}"] if missing else []
            lacks += [f"the reference has no {listed(extra)}"] if extra else []
            advice = "; the hook rename(name, mesh) gives the reference's" if missing else ""
            raise CaseError(f"parameters are matched by name, but {', and '.join(lacks)}{advice}")
        return {
            name: [rank for rank, each in enumerate(ranks) if each.get(name)]
            or [rank for rank, each in enumerate(ranks) if name in each]
            for name in survey.parameters
        }

    def _stored_parameters(self) -> dict[str, Tensor]:
        """By their paths, without wrappers' levels."""
        flattened = {id(run.parameter) for run in self._flat.values()}
        found = self._module.named_parameters(remove_duplicate=False)
        pairs = [(path, each) for path, each in found if id(each) not in flattened]
        runs = [(path, run.parameter) for path, run in self._flat.items()]
        return {self._unwrapped(path): each for path, each in (*pairs, *runs)}

    def _all_parameters(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for path, each in self._stored_parameters().items():
            name = self._renamed(path.removeprefix(self._prefix))
            if found.setdefault(name, each) is not each:
                raise CaseError(f"rename gives two parameters of one rank the name {name}")
        return found

    def _named(self, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
        found: dict[str, T] = {}
        for path, value in pairs:
            found.setdefault(self.name_of(path), value)
        return found

    def _unwrapped(self, path: str) -> str:
        """Without the levels that wrappers add, as `torch.compile` and checkpointing do."""
        return ".".join(p for p in path.split(".") if p in self._parts or not p.startswith("_"))

    def _renamed(self, name: str) -> str:
        if not (self._rename and name) or (renamed := self._rename(name)) is None:
            return name
        if not isinstance(renamed, str):
            raise CaseError(f"rename returned {type(renamed).__name__} for {name}, not a name")
        return renamed

    def _common_prefix(self) -> str:
        """Such as the `module.` of `DistributedDataParallel`."""

        def is_known(name: str) -> bool:
            with contextlib.suppress(Exception):  # `rename` need not expect a wrapper's names
                return self._renamed(name) in self._survey.parameters
            return False

        names, prefix = list(self._stored_parameters()), ""
        while names and not any(map(is_known, names)):
            head = names[0].partition(".")[0] + "."
            if not all(name.startswith(head) for name in names):
                return ""
            names, prefix = [name.removeprefix(head) for name in names], prefix + head
        return prefix


def _under_each_module(parameters: Iterable[str]) -> Counter[str]:
    paths = [name.split(".") for name in parameters]
    return Counter(".".join(path[:depth]) for path in paths for depth in range(len(path)))
