"""A forward and a backward pass, done in the same way for the reference and the candidate."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from parity.core.devices import device
from parity.core.errors import CaseError
from parity.core.keys import Key
from parity.core.sides import Batch
from parity.frameworks.torch import private, process
from parity.frameworks.torch.autograd import OwnBackward
from parity.frameworks.torch.tensors import from_numpy, gathered, local
from parity.subjects.torch import TorchModule
from parity.subjects.torch.hooks import Hooks, call
from parity.subjects.torch.inputs import by_name
from parity.subjects.torch.nesting import tensors_in, with_tensors

_AUTOCAST = {"mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}


@dataclass(frozen=True)
class Settings:
    """What both sides have in common."""

    dtype: str
    """The job's, or `float64`."""
    compiled: bool
    seed: int
    optimizer: str
    """For a subject that has none of its own."""
    argument_names: tuple[str, ...]
    float_inputs: frozenset[str]
    rate: float = 1.0
    loss_scale: float = 1.0
    accumulate: int = 1
    policy: str = ""
    """The 16-bit dtype that the sharded module casts to by itself, if it does."""
    casts_itself: bool = False
    """If so, this side's forward pass needs no autocast."""


class Pass:
    """One batch on its way through a module."""

    def __init__(
        self,
        subject: TorchModule,
        settings: Settings,
        batch: Batch,
        shares: Mapping[Key, float] | None = None,
    ) -> None:
        """`shares` weigh each output in the default loss, so that uneven blocks still average."""
        self._subject, self._settings, self._shares = subject, settings, shares or {}
        self.tensors = {name: from_numpy(array) for name, array in batch.items()}
        for name, tensor in self.tensors.items():
            if settings.dtype == "float64" and tensor.is_floating_point():
                self.tensors[name] = tensor.double()
            self.tensors[name].requires_grad_(name in settings.float_inputs)
        self.output: Any = None
        self.outputs: dict[Key, torch.Tensor] = {}

    def forward(self, module: Callable[..., Any]) -> "Pass":
        inputs = self.inputs()
        process.seed(self._settings.seed)
        with casting(self._settings, not self._settings.casts_itself):
            self.output = module(**inputs) if isinstance(inputs, Mapping) else module(*inputs)
        self.outputs = {
            Key.of_output(part): each for part, each in tensors_in(self.output, "").items()
        }
        return self

    def backward(
        self, module: nn.Module, hooks: Hooks, mesh: DeviceMesh | None = None, among: int = 1
    ) -> torch.Tensor:
        """As one `among` so many micro-batches: adds to the gradients, and returns its loss.

        `finish` must follow the last.
        """
        factor = self._settings.loss_scale / among
        # The loss may run the backward pass itself, inside a context of its own.
        with casting(self._settings), OwnBackward(factor) as own:
            loss = self._loss(module, hooks, mesh)
        if loss.requires_grad and not own.covers(loss):
            with default_dtype(self._settings):
                scaled = loss if factor == 1 else loss * factor
                call(hooks.backward or _backward, loss=scaled, module=module)
        _unscale(self.tensors.values(), self._settings)
        return gathered(loss.detach()).reshape(())

    def finish(self, module: nn.Module, hooks: Hooks, mesh: DeviceMesh | None = None) -> None:
        _unscale(module.parameters(), self._settings)
        if hooks.finish_gradients:
            call(hooks.finish_gradients, module=module, mesh=mesh)

    def input_gradients(self) -> dict[Key, torch.Tensor | None]:
        return {input_key(name): t.grad for name, t in self.tensors.items() if t.requires_grad}

    def inputs(self) -> Any:
        """A tuple of the module's arguments, or a dict of its keywords."""
        # A clone is no leaf, so the module may change it in place.
        given = by_name(self._subject.inputs, self._settings.argument_names)
        arguments = with_tensors(given, "input", lambda name, _: self.tensors[name].clone())
        return arguments if isinstance(self._subject.inputs, Mapping) else tuple(arguments.values())

    def _loss(self, module: nn.Module, hooks: Hooks, mesh: DeviceMesh | None) -> Any:
        function, output = hooks.loss or self._subject.loss, self.output
        if function is None:
            return self._mean_squared_error()
        if not hooks.loss:  # the reference's loss is written for whole tensors
            output = with_tensors(output, "output", lambda _, tensor: gathered(tensor))
        offers = {"target": self.target(), "module": module, "inputs": self.inputs(), "mesh": mesh}
        loss = call(function, output=output, **offers)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if hasattr(loss, "shape") else repr(loss)
            raise CaseError(f"the loss must be a tensor with one entry, not {found}")
        return loss

    def target(self) -> Any:
        if self._subject.target is not None:
            return with_tensors(self._subject.target, "target", lambda name, _: self.tensors[name])
        drawn = tuple(each for name, each in self.tensors.items() if name.startswith("target"))
        return drawn[0] if len(drawn) == 1 else drawn

    def _mean_squared_error(self) -> Any:
        outputs = {key: each for key, each in self.outputs.items() if each.is_floating_point()}
        targets = [each for name, each in self.tensors.items() if name.startswith("target")]
        if [each.shape for each in outputs.values()] != [each.shape for each in targets]:
            raise CaseError("mean squared error needs a target of each output's shape: pass loss=")
        loss: Any = 0
        for key, fallback in zip(outputs, targets, strict=True):
            output = gathered(outputs[key])
            output = output.to(torch.promote_types(output.dtype, torch.float32))
            target = self.tensors.get(target_name(key), fallback)
            mean = (output - target).masked_fill(output.isinf(), 0).square().mean()
            loss = loss + mean * self._shares.get(key, 1)
        return loss


@contextlib.contextmanager
def casting(settings: Settings, autocast: bool = True) -> Iterator[None]:
    narrow = _AUTOCAST.get(settings.dtype) if autocast else None
    with default_dtype(settings), torch.autocast(device(), narrow, enabled=bool(narrow)):
        yield


def _unscale(tensors: Iterable[torch.Tensor], settings: Settings) -> None:
    for each in tensors if settings.loss_scale != 1 else ():
        if each.grad is not None:
            each.grad = each.grad / settings.loss_scale


def input_key(name: str) -> Key:
    """For an input's name in a batch."""
    return Key.of_input(name.removeprefix("input:"))


def target_name(output: Key) -> str:
    """In a batch."""
    return f"target{output.part}"


def _backward(loss: torch.Tensor) -> None:
    loss.backward()


@contextlib.contextmanager
def default_dtype(settings: Settings) -> Iterator[None]:
    """In a float64 run, the tensors that a module makes for itself are float64 too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if settings.dtype == "float64" else before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    before = {name: local(each.detach()).clone() for name, each in module.named_buffers()}
    yield
    for name, buffer in module.named_buffers():
        now, old = local(buffer.detach()), before.get(name)
        if old is not None and now.shape == old.shape and not torch.equal(now, old):
            now.copy_(old)


@contextlib.contextmanager
def watching(
    modules: Mapping[str, nn.Module], see: Callable[[Key, torch.Tensor], None]
) -> Iterator[Counter[str]]:
    """Shows `see` each tensor that a module returns, and counts the calls."""
    calls: Counter[str] = Counter()

    def hook(name: str, output: Any) -> None:
        calls[name] += 1
        for part, tensor in tensors_in(output, "").items():
            see(Key.of_layer(name, calls[name], part), tensor)

    with hooked(modules, hook):
        yield calls


@contextlib.contextmanager
def hooked(
    modules: Mapping[str, nn.Module], hook: Callable[[str, Any], None], first: bool = False
) -> Iterator[None]:
    """Calls `hook` with a submodule's label and output: after its other hooks, or `first`."""
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            if name and not isinstance(module, torch.jit.ScriptModule):
                see = partial(_pass_on, hook, label_of(name))
                stack.callback(module.register_forward_hook(see, prepend=first).remove)
        yield


def label_of(name: str) -> str:
    """Names that begin with `output` are kept for the model's own."""
    return f"self.{name}" if name.startswith("output") else name


def _pass_on(hook: Callable[[str, Any], None], label: str, *call: Any) -> None:
    if not private.in_backward():
        hook(label, call[-1])
