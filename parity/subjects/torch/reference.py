"""The reference: the subject's own module, unsharded, in this process."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from parity.core.arrays import checksum
from parity.core.keys import LOSS, Key
from parity.core.sides import Batch, Observation, State, Trace
from parity.core.spill import release, stored, trim_heap, worth_freeing
from parity.frameworks.torch import rounding
from parity.frameworks.torch.storage import free, refill
from parity.frameworks.torch.tensors import from_numpy, to_numpy
from parity.subjects.torch import TorchModule, optimizers
from parity.subjects.torch.hooks import Hooks, call
from parity.subjects.torch.passes import Pass, Settings, buffers_kept, watching
from parity.subjects.torch.survey import Survey


class ModuleReference:
    scales_loss = False

    def __init__(self, subject: TorchModule, settings: Settings, survey: Survey) -> None:
        self.module = copy.deepcopy(subject.module)
        if settings.dtype == "float64":
            self.module.double()
        survey.set_modes(self.module, dict(self.module.named_modules()))
        self.settings, self.survey = settings, survey
        self._subject = subject
        self._parameters = {
            key: self.module.get_parameter(n) for n, key in survey.parameters.items()
        }
        self._run = torch.compile(self.module) if settings.compiled else self.module
        self._numbers: set[Key] = set()
        """The slots that the optimizer keeps as Python numbers."""
        self._unloaded: set[Key] = set()
        self._rounding_seed = 0
        self.changed_gradients = False
        """Whether the subject's own `step` has changed a gradient before the optimizer saw it."""

    def round_randomly(self, seed: int) -> None:
        self._rounding_seed = seed

    @cached_property
    def optimizer(self) -> Optimizer:
        recipe = self._subject.optimizer or self.settings.optimizer
        parameters, original = dict(self.module.named_parameters()), self._subject.module
        return optimizers.build(recipe, self.module, parameters, original, self.settings.rate)

    @property
    def adaptive(self) -> bool:
        return type(self.optimizer) is not torch.optim.SGD or self._subject.step is not None

    def state(self) -> State:
        buffers = {key: self.module.get_buffer(name) for name, key in self.survey.buffers.items()}
        slots = optimizers.slots_of(self.optimizer, self._parameters)
        self._numbers.update(key for key, each in slots.items() if not torch.is_tensor(each))
        return stored(
            (k, to_numpy(each)) for k, each in (self._parameters | buffers | slots).items()
        )

    def unload(self) -> None:
        for key in worth_freeing({key: each.nbytes for key, each in self._parameters.items()}):
            self._unloaded.add(key)
            free(self._parameters[key])
        if self._unloaded and hasattr(vars(self).get("optimizer"), "state"):
            self.optimizer.state.clear()
        trim_heap()

    def load(self, state: State) -> None:
        values = {key.name: each for key, each in state.items() if key.role != "slot"}
        while self._unloaded:
            key = self._unloaded.pop()
            refill(self._parameters[key], values.pop(key.name))
            release()
        assign(self.module, values)
        if self.settings.dtype == "float64" or not hasattr(self.optimizer, "state"):
            return
        self.optimizer.state.clear()
        for key, array in state.items():
            if key.role == "slot":
                value = array.item() if key in self._numbers else from_numpy(array)
                self.optimizer.state[self.module.get_parameter(key.weight)][key.part] = value

    def probe(self, batch: Batch) -> Observation[np.ndarray | None]:
        return self.observe(batch, with_weights=False)

    def observe(self, batch: Batch, with_weights: bool = True) -> Observation[np.ndarray | None]:
        trace: dict[Key, np.ndarray | None] = {}
        cotangents: dict[Key, np.ndarray] = {}
        finished: list[Key] = []
        samples = next((each.shape[:1] for each in batch.values() if each.ndim), None)

        def keep(key: Key, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                cotangents[key] = to_numpy(gradient)

        def see(key: Key, tensor: torch.Tensor) -> None:
            trace[key] = to_numpy(tensor)
            if tensor.requires_grad and tensor.shape[:1] == samples:
                stack.callback(tensor.register_hook(partial(keep, key)).remove)

        with contextlib.ExitStack() as stack, buffers_kept(self.module):
            stack.enter_context(rounding.scope(self._rounding_seed))
            for key in self.survey.weights:
                hook = self._parameters[key].register_hook(lambda _, k=key: finished.append(k))
                stack.callback(hook.remove)
            with watching(dict(self.module.named_modules()), see):
                run = Pass(self._subject, self.settings, batch).forward(self.module)
            loss = run.backward(self.module, Hooks())
        if self.settings.compiled and not self._rounding_seed:  # hooks would change the compiling
            with buffers_kept(self.module):
                run = Pass(self._subject, self.settings, batch).forward(self._run)
                loss = run.backward(self.module, Hooks())

        trace |= {key: to_numpy(each) for key, each in run.outputs.items()}
        trace[LOSS] = to_numpy(loss)
        order = dict.fromkeys([*finished, *self.survey.weights] if with_weights else [])
        gradients = {
            key.gradient: self._parameters[key].grad for key in order
        } | run.input_gradients()
        trace |= stored(
            (k, None if each is None else to_numpy(each)) for k, each in gradients.items()
        )
        self.module.zero_grad()
        return Observation(trace, cotangents)

    def forward(self, batch: Batch) -> dict[Key, np.ndarray]:
        """Each layer's output and the module's, with no loss."""
        found: dict[Key, np.ndarray] = {}

        def see(key: Key, tensor: torch.Tensor) -> None:
            found[key] = to_numpy(tensor)

        with buffers_kept(self.module), watching(dict(self.module.named_modules()), see):
            outputs = Pass(self._subject, self.settings, batch).forward(self.module).outputs
        return found | {key: to_numpy(each) for key, each in outputs.items()}

    def step(self, batch: Batch) -> Trace:
        with rounding.scope(self._rounding_seed):
            run = Pass(self._subject, self.settings, batch)
            run.forward(self.module if self._rounding_seed else self._run)
            loss = run.backward(self.module, Hooks())
            self._take_step()
        return {LOSS: to_numpy(loss)}

    def apply(self, gradients: Trace) -> None:
        for key in self.survey.weights:
            given, parameter = gradients.get(key.gradient), self._parameters[key]
            parameter.grad = None if given is None else from_numpy(given).to(parameter.dtype)
        self._take_step()

    def _take_step(self) -> None:
        def marks() -> list[int]:
            found = (each.grad for each in self._parameters.values())
            return [checksum(to_numpy(each)) for each in found if each is not None]

        def compare(*_: object) -> None:
            self.changed_gradients |= marks() != before

        with contextlib.ExitStack() as stack:
            if (
                self._subject.step
                and isinstance(self.optimizer, Optimizer)
                and not self._rounding_seed
            ):
                before = marks()
                stack.enter_context(self.optimizer.register_step_pre_hook(compare))
            take_step(self._subject.step, self.module, self.optimizer)


def take_step(
    step: Callable[..., object] | None,
    module: nn.Module,
    optimizer: Optimizer,
    mesh: DeviceMesh | None = None,
) -> None:
    if step:
        call(step, module=module, optimizer=optimizer, mesh=mesh)
    else:
        optimizer.step()
    module.zero_grad()


def assign(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    with torch.no_grad():
        for name, array in arrays.items():
            value = from_numpy(array).to(tensors[name].dtype)
            if not torch.equal(tensors[name], value):  # an expanded buffer can't be written to
                tensors[name].copy_(value)
            release()
