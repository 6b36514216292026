"""The reference: the subject's own module, unsharded, in this process."""

import contextlib
import copy
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from parity.backends.torch import free, from_numpy, refill, to_numpy
from parity.running.sides import Arrays, Batch, Observation, State
from parity.spill import release, stored, trim_heap, worth_freeing
from parity.subjects import TorchModule
from parity.torch_modules import optimizers
from parity.torch_modules.hooks import Hooks, call
from parity.torch_modules.passes import Pass, Settings, buffers_kept, watching
from parity.torch_modules.survey import Survey
from parity.trace import Key, Trace


class ModuleReference:
    scales_loss = False

    def __init__(self, subject: TorchModule, settings: Settings, survey: Survey) -> None:
        self.module = copy.deepcopy(subject.module)
        if settings.dtype == "float64":
            self.module.double()
        survey.set_modes(self.module, dict(self.module.named_modules()))
        self.settings, self.survey = settings, survey
        self._subject = subject
        self._parameters = dict(self.module.named_parameters())
        self._run = torch.compile(self.module) if settings.compiled else self.module
        self._numbers: set[str] = set()
        """The slots that the optimizer keeps as Python numbers."""
        self._unloaded: set[str] = set()

    @cached_property
    def optimizer(self) -> Any:
        recipe = self._subject.optimizer or self.settings.optimizer
        original, rate = self._subject.module, self.settings.rate
        return optimizers.build(recipe, self.module, self._parameters, original, rate)

    @property
    def adaptive(self) -> bool:
        return type(self.optimizer) is not torch.optim.SGD or self._subject.step is not None

    def state(self) -> State:
        values = self._parameters | dict(self.module.named_buffers())
        slots = optimizers.slots_of(self.optimizer, self._parameters)
        self._numbers.update(name for name, each in slots.items() if not torch.is_tensor(each))
        return State(
            stored((name, to_numpy(values[name])) for name in self.survey.weights),
            stored((n, to_numpy(values[n])) for n in [*self.survey.frozen, *self.survey.buffers]),
            stored((name, to_numpy(each)) for name, each in slots.items()),
        )

    def unload(self) -> None:
        for name in worth_freeing({name: each.nbytes for name, each in self._parameters.items()}):
            self._unloaded.add(name)
            free(self._parameters[name])
        if self._unloaded and hasattr(vars(self).get("optimizer"), "state"):
            self.optimizer.state.clear()
        trim_heap()

    def load(self, state: State) -> None:
        values = state.weights | state.buffers
        while self._unloaded:
            name = self._unloaded.pop()
            refill(self._parameters[name], values.pop(name))
            release()
        assign(self.module, values)
        if self.settings.dtype == "float64" or not hasattr(self.optimizer, "state"):
            return
        self.optimizer.state.clear()
        for name, array in state.slots.items():
            weight, _, slot = name.rpartition(":")
            value = array.item() if name in self._numbers else from_numpy(array)
            self.optimizer.state[self._parameters[weight]][slot] = value

    def probe(self, batch: Batch) -> Observation:
        return self.observe(batch, with_weights=False)

    def observe(self, batch: Batch, with_weights: bool = True) -> Observation:
        trace: Trace = {}
        cotangents: Arrays = {}
        finished: list[str] = []
        samples = next((each.shape[:1] for each in batch.values() if each.ndim), None)

        def keep(name: str, gradient: Any) -> None:
            if gradient is not None:
                cotangents[name] = to_numpy(gradient)

        def see(name: str, tensor: Any) -> None:
            trace[Key("forward", name)] = to_numpy(tensor)
            if tensor.requires_grad and tensor.shape[:1] == samples:
                stack.callback(tensor.register_hook(partial(keep, name)).remove)

        with contextlib.ExitStack() as stack, buffers_kept(self.module):
            for name in self.survey.weights:
                hook = self._parameters[name].register_hook(lambda _, n=name: finished.append(n))
                stack.callback(hook.remove)
            with watching(dict(self.module.named_modules()), see):
                run = Pass(self._subject, self.settings, batch).forward(self.module)
            loss = run.backward(self.module, Hooks())
        if self.settings.compiled:  # hooks would change what the compiler does
            with buffers_kept(self.module):
                run = Pass(self._subject, self.settings, batch).forward(self._run)
                loss = run.backward(self.module, Hooks())

        trace |= {Key("forward", name): to_numpy(each) for name, each in run.outputs.items()}
        trace[Key("loss", "loss")] = to_numpy(loss)
        order = dict.fromkeys([*finished, *self.survey.weights] if with_weights else [])
        gradients = {name: self._parameters[name].grad for name in order} | run.input_gradients()
        trace |= stored(
            (Key("gradient", name), None if each is None else to_numpy(each))
            for name, each in gradients.items()
        )
        self.module.zero_grad()
        return Observation(trace, cotangents)

    def outputs(self, batch: Batch) -> Arrays:
        with buffers_kept(self.module):
            outputs = Pass(self._subject, self.settings, batch).forward(self._run).outputs
        return {name: to_numpy(each) for name, each in outputs.items()}

    def step(self, batch: Batch) -> Trace:
        run = Pass(self._subject, self.settings, batch).forward(self._run)
        loss = run.backward(self.module, Hooks())
        self._step()
        return {Key("loss", "loss"): to_numpy(loss)}

    def apply(self, gradients: Mapping[str, np.ndarray | None]) -> None:
        for name in self.survey.weights:
            given, parameter = gradients.get(name), self._parameters[name]
            parameter.grad = None if given is None else from_numpy(given).to(parameter.dtype)
        self._step()

    def _step(self) -> None:
        take_step(self._subject.step, self.module, self.optimizer)


def take_step(step: Any, module: Any, optimizer: Any, mesh: Any = None) -> None:
    if step:
        call(step, module=module, optimizer=optimizer, mesh=mesh)
    else:
        optimizer.step()
    module.zero_grad()


def assign(module: Any, arrays: Arrays) -> None:
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    with torch.no_grad():
        for name, array in arrays.items():
            value = from_numpy(array).to(tensors[name].dtype)
            if not torch.equal(tensors[name], value):  # an expanded buffer can't be written to
                tensors[name].copy_(value)
            release()
