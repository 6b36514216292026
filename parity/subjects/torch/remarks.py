"""On a rank: what is amiss or untested in a sharded module, before anything has run."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from warnings import WarningMessage

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from parity.core.mesh import Mesh
from parity.core.sides import Remarks
from parity.frameworks.torch.groups import from_every_rank
from parity.subjects.torch import TorchModule
from parity.subjects.torch.matching import Matched
from parity.subjects.torch.survey import Survey

_UNRESOLVED = re.compile(r"Parallelize plan key '(.*?)' could not be resolved")


def on_setup(
    subject: TorchModule,
    survey: Survey,
    mesh: Mesh,
    sharded: nn.Module,
    matched: Matched,
    warned: Iterable[WarningMessage],
    keepers: Mapping[str, Sequence[int]],
    is_whole: bool,
) -> Remarks:
    """A collective. `keepers` are the ranks that keep each weight's slots, and `is_whole` says
    whether this rank has all of every weight."""
    problems = [
        f"the pattern {pattern!r} of split= matches no parameter"
        for pattern in _patterns(subject)
        if not any(fnmatchcase(name, pattern) for name in survey.parameters)
    ]
    notes = []
    modules = [f".{name}" for name, _ in subject.module.named_modules(remove_duplicate=False)]
    for message in dict.fromkeys(str(each.message) for each in warned):
        # torch warns of the rest of a key wherever it stops matching, even if it matches elsewhere.
        if not (match := _UNRESOLVED.match(message)):
            notes.append(f"parallelize warned: {message.strip().partition(chr(10))[0]}")
        elif not any(fnmatchcase(name, f"*.{match[1]}") for name in modules):
            problems.append(f"{match[1]!r} in the plan of parallelize_module matches no module")
    for alias in matched.untied():
        notes.append(
            f"{alias} is tied to {survey.aliases[alias]} in the reference, but is a parameter of "
            "its own in the sharded module."
        )
    blocks = math.prod(split.count(mesh) for split in survey.splits)
    wrappers = DistributedDataParallel | FSDPModule | FullyShardedDataParallel
    syncs = all(from_every_rank(is_whole)) or any(
        isinstance(m, wrappers) for m in sharded.modules()
    )
    if syncs and blocks == 1 < mesh.size:
        notes.append(
            "Every rank got the whole batch, so the syncing of gradients was not tested. With "
            f'mesh={{"data": {mesh.size}}}, each gets a block of its own.'
        )
    if hides_slots := not any(keepers.values()):
        notes.append(
            "The optimizer steps other tensors than the module's parameters, so its state is "
            "judged only through the updates that follow from it."
        )
    splits_slots = any(0 < len(ranks) < len(matched.holders[n]) for n, ranks in keepers.items())
    return Remarks(
        notes,
        list(dict.fromkeys(problems)),
        only_splits_batch=blocks == mesh.size > 1,
        may_be_whole=splits_slots or subject.split is False,
        hides_slots=hides_slots,
    )


def meant_split(subject: TorchModule, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _patterns(subject))


def _patterns(subject: TorchModule) -> Iterable[str]:
    if isinstance(subject.split, bool):
        return ()
    return [subject.split] if isinstance(subject.split, str) else subject.split
