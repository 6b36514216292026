"""Finds a process's models and variables, and gives them the names that they are recorded under."""

import gc
import itertools
import weakref
from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from parity.frameworks.torch.ranks import is_dtensor
from parity.subjects.script import lines
from parity.subjects.script.probe.torch import runtimes_private as runtimes
from parity.subjects.script.probe.torch.held import LocalVariable
from parity.subjects.script.probe.torch.tape import Tape


class Census:
    def __init__(self) -> None:
        self._serial = itertools.count()
        self._made: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer]
        self._optimizers = weakref.WeakValueDictionary()
        self.forget()

    def forget(self) -> None:
        """What was found when it was taken."""
        self._modules: dict[int, nn.Module] = {}
        self._names: dict[int, list[lines.Name]] = {}
        self._by_tensor: dict[int, list[LocalVariable]] = {}
        self.layers: dict[int, int] = {}
        """By a module's `id`. A wrapper is the same layer as what it wraps."""
        self.variables: list[LocalVariable] = []

    def add_module(self, module: nn.Module) -> None:
        self._made[next(self._serial)] = module

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers[id(optimizer)] = optimizer

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def take(self, tape: Tape, first: nn.Module | None) -> None:
        """Record every model and variable that exists now. The model around `first` is number 0."""
        gc.collect()
        alive = {id(each): each for each in self._made.values() if "_modules" in vars(each)}
        inner = {id(child) for each in alive.values() for child in runtimes.children(each).values()}
        models = [each for key, each in alive.items() if key not in inner]
        models = [each for each in models if has_parameters(each)]
        models.sort(key=lambda model: all(each is not first for each in model.modules()))
        for number, model in enumerate(models):
            self._name(model, number, "")
            while (core := runtimes.wrapped(model)) is not None:
                model = core
            tape.add(lines.Model(id=number, label=type(model).__name__.removeprefix("FSDP")))
        for key, module in self._modules.items():
            while (core := runtimes.wrapped(module)) is not None:
                module = core
            self.layers[key] = self.layers.setdefault(id(module), len(self.layers))
            if id(module) == key:
                tape.add(lines.Layer(id=self.layers[key], names=self._names[key]))
        for held in runtimes.variables(list(self._modules.values())):
            self._register(held, tape)
        for optimizer in list(self._optimizers.values()):
            list(self.of(optimizer, tape))

    def is_outdated(self, root: nn.Module) -> bool:
        """The model has been made, wrapped or sharded since."""
        swapped = any(each.gathered for each in self.variables)
        unknown = (id(each) not in self._by_tensor for each in root.parameters())
        return id(root) not in self.layers or (not swapped and any(unknown))

    def in_no_optimizer(self) -> list[LocalVariable]:
        """The weights that only the script itself could update."""
        groups = (group for each in self._optimizers.values() for group in each.param_groups)
        tensors = (id(tensor) for group in groups for tensor in group["params"])
        stepped = [held for each in tensors for held in self._by_tensor.get(each, [None])]
        if not all(each and each.homes for each in stepped):  # master copies, of any of them
            return []
        homes = {(id(module), name) for each in stepped if each for module, name in each.homes}
        weights = (each for each in self.variables if each.role == "weight")
        return [w for w in weights if not any((id(m), name) in homes for m, name in w.homes)]

    def tensors_of(self, layers: Collection[int]) -> Iterator[torch.Tensor]:
        for held in self.variables:
            if any(self.layers.get(id(module)) in layers for module, _ in held.homes):
                yield held.tensor

    def caches(self) -> Iterator[tuple[int, str, torch.Tensor]]:
        """The buffers that are no variables, each with its layer and its name there."""
        homes = {(id(module), name) for held in self.variables for module, name in held.homes}
        for key, module in self._modules.items():
            for name, each in module.named_buffers(recurse=False):
                if (key, name) not in homes and runtimes.is_real(each):
                    yield self.layers[key], name, each

    def of(
        self, optimizer: Optimizer, tape: Tape
    ) -> Iterator[tuple[LocalVariable, dict[str, object]]]:
        """The variables that it would step now, each with its group."""
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                if id(tensor) not in self._by_tensor:
                    for held in list(self._viewed_by(tensor)) or [LocalVariable(tensor)]:
                        self._register(held, tape)
                yield from ((held, group) for held in self._by_tensor[id(tensor)])

    def _viewed_by(self, tensor: torch.Tensor) -> Iterator[LocalVariable]:
        """The parts of whole parameters that an optimizer's own tensor shares its memory with."""
        if is_dtensor(tensor) or not tensor.is_contiguous():
            return
        for each in self.variables:
            other = each.tensor
            if not each.homes or each.whole or other.dtype != tensor.dtype:
                continue
            shift = (tensor.data_ptr() - other.data_ptr()) // tensor.itemsize
            start, stop = max(0, shift), min(other.numel(), shift + tensor.numel())
            if start < stop and other.is_contiguous() and other.device == tensor.device:
                span = slice(start - shift, stop - shift)
                yield LocalVariable(
                    tensor, each.homes, whole=tuple(other.shape), start=start, span=span
                )

    def _name(self, module: nn.Module, model: int, path: str) -> None:
        self._modules[id(module)] = module
        self._names.setdefault(id(module), []).append((model, path))
        is_wrapper = runtimes.wrapped(module) is not None
        for name, child in runtimes.children(module).items():
            if (model, "") not in self._names.get(id(child), ()):  # a child may know its root
                self._name(child, model, path if is_wrapper else _joined(path, name))

    def _register(self, held: LocalVariable, tape: Tape) -> None:
        if is_dtensor(held.tensor):
            from parity.frameworks.torch.dtensors import has_its_shape, index_of

            if has_its_shape(held.tensor):
                held.whole, held.index = tuple(held.tensor.shape), index_of(held.tensor)
            else:
                held.whole = held.index = None
        held.id = len(self.variables)
        self.variables.append(held)
        self._by_tensor.setdefault(id(held.tensor), []).append(held)
        names = [
            (model, _joined(path, name))
            for module, name in held.homes
            for model, path in self._names.get(id(module), ())
        ]
        tape.add(
            lines.Variable(
                id=held.id,
                names=sorted(names, key=lambda each: each[0]),
                role=held.role,
                whole=held.whole,
                index=lines.runs_of(held.index),
                start=held.start,
                gathered=held.gathered,
            )
        )


def has_parameters(module: nn.Module) -> bool:
    return any(runtimes.is_real(each) for each in module.parameters())


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
