"""The reference: the subject's own module, unsharded, in this process."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch.optim import Optimizer

from parity.core.arrays import checksum
from parity.core.devices import device
from parity.core.keys import LOSS, REPORTED_LOSS, Key
from parity.core.sides import Batch, GivenState, Observation, State, Trace
from parity.core.spill import Store, release, stored, trim_heap, worth_freeing
from parity.frameworks.torch import rounding
from parity.frameworks.torch.storage import free, refill
from parity.frameworks.torch.tensors import from_numpy, to_numpy
from parity.subjects.torch import TorchModule, optimizers
from parity.subjects.torch.copies import Values, assign, copy_of
from parity.subjects.torch.hooks import Hooks, read_hooks
from parity.subjects.torch.passes import Pass, Settings, buffers_kept, watching
from parity.subjects.torch.stepping import Groups, Stepper, groups_of, intercepted, set_groups
from parity.subjects.torch.survey import Survey


class ModuleReference:
    scales_loss = False

    def __init__(
        self, subject: TorchModule, settings: Settings, survey: Survey, parked: Values
    ) -> None:
        self.module = copy_of(subject.module, parked, settings.dtype == "float64").to(device())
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
        self._reads_on_entry = bool(subject.step and read_hooks(subject.hooks).train_step)
        """A candidate's own step shows its gradients as the optimizer gets them, so clipped."""
        self.steps_before = self._taken = 0
        """How many steps led to the states that are loaded."""
        self.changed_gradients = False
        """Whether the subject's own `step` has changed a gradient before the optimizer saw it."""

    def round_randomly(self, seed: int) -> None:
        self._rounding_seed = seed

    @cached_property
    def _stepper(self) -> Stepper:
        recipe = self._subject.optimizer or self.settings.optimizer
        parameters, original = dict(self.module.named_parameters()), self._subject.module
        built = optimizers.build(recipe, self.module, parameters, original, self.settings.rate)
        return Stepper(built, self._subject.scheduler)

    @property
    def optimizer(self) -> Optimizer:
        return self._stepper.optimizer

    def forget_steps(self) -> None:
        vars(self).pop("_stepper", None)
        self._taken = self.steps_before

    def survey_schedule(self, gradients: Trace, steps: int) -> None:
        """Takes that many steps with a new optimizer, and notes how its settings change.

        A scheduler can't be set back, so from then on the settings are read from those notes.
        """

        def note(step: Callable[[], object]) -> object:
            schedule[-1] = groups_of(self.optimizer)
            return step()

        self.forget_steps()
        schedule: list[Groups] = []
        states = [self._stepper.schedule_state(self._parameters)]
        for _ in range(steps):
            schedule.append(groups_of(self.optimizer))
            with intercepted(self.optimizer, note):
                self.apply(gradients)
            states.append(self._stepper.schedule_state(self._parameters))
        if self._subject.scheduler or len(set(map(repr, schedule))) > 1:
            self.survey = replace(self.survey, schedule=schedule, schedule_states=states)

    @property
    def adaptive(self) -> bool:
        return type(self.optimizer) is not torch.optim.SGD or self._subject.step is not None

    def state(self) -> State:
        buffers = {key: self.module.get_buffer(name) for name, key in self.survey.buffers.items()}
        slots = optimizers.slots_of(self.optimizer, self._parameters)
        self._numbers.update(key for key, each in slots.items() if not torch.is_tensor(each))
        found = stored((k, to_numpy(v)) for k, v in (self._parameters | buffers | slots).items())
        return found | (self.survey.schedule_states[self._taken] if self.survey.schedule else {})

    def unload(self) -> None:
        for key in worth_freeing({key: each.nbytes for key, each in self._parameters.items()}):
            self._unloaded.add(key)
            free(self._parameters[key])
        if self._unloaded and "_stepper" in vars(self) and hasattr(self.optimizer, "state"):
            self.optimizer.state.clear()
        trim_heap()

    def load(self, state: GivenState) -> None:
        for key in self._unloaded:
            refill(self._parameters[key], state[key])
            release()
        others = [key for key in state if key.role != "slot" and key not in self._unloaded]
        self._unloaded = set()
        assign(self.module, ((key.name, state[key]) for key in others))
        if self.survey.schedule:
            self.forget_steps()
        if self.settings.dtype == "float64" or not hasattr(self.optimizer, "state"):
            return
        self.optimizer.state.clear()
        for key in state:
            if key.role == "slot" and key.weight:
                value = state[key].item() if key in self._numbers else from_numpy(state[key])
                self.optimizer.state[self.module.get_parameter(key.weight)][key.part] = value
                release()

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
            self.module.zero_grad()
            with watching(dict(self.module.named_modules()), see):
                run = Pass(self._subject, self.settings, batch).forward(self.module)
            with self._large_gradients_taken(keep=with_weights) as taken:
                loss = self._backward(run)
        if self.settings.compiled and not self._rounding_seed:  # hooks would change the compiling
            with buffers_kept(self.module):
                self.module.zero_grad()
                run = Pass(self._subject, self.settings, batch).forward(self._run)
                loss = self._backward(run)
        if self._reads_on_entry:
            self._run_up_to_the_optimizer()

        trace |= {key: to_numpy(each) for key, each in run.outputs.items()}
        trace[LOSS] = to_numpy(loss)
        order = dict.fromkeys([*finished, *self.survey.weights] if with_weights else [])
        gradients = {
            key.gradient: self._parameters[key].grad for key in order
        } | run.input_gradients()
        trace |= stored(
            (k, taken.get(k) if each is None else to_numpy(each)) for k, each in gradients.items()
        )
        self.module.zero_grad()
        return Observation(trace, cotangents)

    @contextlib.contextmanager
    def _large_gradients_taken(self, keep: bool) -> Iterator[dict[Key, np.ndarray]]:
        """Each leaves memory as soon as the backward pass has it, if nothing will change it."""
        taken: dict[Key, np.ndarray] = {}
        settings, count = self.settings, itertools.count()
        final = not (settings.compiled or self._reads_on_entry) and settings.loss_scale == 1
        sizes = {key: self._parameters[key].nbytes for key in self.survey.weights if final}

        def take(key: Key, parameter: torch.Tensor) -> None:
            if keep and parameter.grad is not None:
                store.add((key.gradient, next(count)), to_numpy(parameter.grad, copy=False))
            parameter.grad = None

        with Store[tuple[Key, int], np.ndarray]() as store:
            for key in worth_freeing(sizes):
                hook = self._parameters[key].register_post_accumulate_grad_hook(partial(take, key))
                store.callback(hook.remove)
            yield taken
            # Reentrant checkpointing makes several backward passes.
            for (key, _), part in store.all().items():
                taken[key] = taken[key] + part if key in taken else part

    def forward(self, batch: Batch) -> dict[Key, np.ndarray]:
        """Each layer's output and the module's, with no loss."""
        found: dict[Key, np.ndarray] = {}

        def see(key: Key, tensor: torch.Tensor) -> None:
            found[key] = to_numpy(tensor)

        with (
            buffers_kept(self.module),
            rounding.scope(self._rounding_seed),
            watching(dict(self.module.named_modules()), see),
        ):
            outputs = Pass(self._subject, self.settings, batch).forward(self.module).outputs
        return found | {key: to_numpy(each) for key, each in outputs.items()}

    def step(self, batch: Batch) -> Trace:
        with rounding.scope(self._rounding_seed):
            self.module.zero_grad()
            run = Pass(self._subject, self.settings, batch)
            loss = self._backward(run.forward(self.module if self._rounding_seed else self._run))
            self._take_step()
        self.module.zero_grad()
        return {REPORTED_LOSS: to_numpy(loss)}

    def apply(self, gradients: Trace) -> None:
        def give() -> None:
            for key in self.survey.weights:
                given, parameter = gradients.get(key.gradient), self._parameters[key]
                parameter.grad = None if given is None else from_numpy(given).to(parameter.dtype)
                release()

        give()
        with rounding.scope(self._rounding_seed):
            self._take_step(give if self._reads_on_entry else None)
        self.module.zero_grad()

    def _backward(self, run: Pass) -> torch.Tensor:
        loss = run.backward(self.module, Hooks())
        run.finish(self.module, Hooks())
        return loss

    def _run_up_to_the_optimizer(self) -> None:
        def stop(_: object) -> None:
            raise _Entered

        with contextlib.suppress(_Entered), intercepted(self.optimizer, stop):
            self._stepper.take(self._subject.step, self.module)

    def _take_step(self, on_entry: Callable[[], None] | None = None) -> None:
        def marks() -> list[int]:
            found = (each.grad for each in self._parameters.values())
            watched = self._subject.step and not self._rounding_seed
            return [checksum(to_numpy(each)) for each in found if each is not None and watched]

        def enter(step: Callable[[], object]) -> object:
            self.changed_gradients |= marks() != before
            if on_entry:
                on_entry()
            if schedule := self.survey.schedule:
                set_groups(self.optimizer, schedule[self._taken])
            return step()

        before = marks()
        with intercepted(self.optimizer, enter):
            self._stepper.take(self._subject.step, self.module)
        self._taken += 1


class _Entered(BaseException):
    """Ends the subject's `step` where it calls the optimizer's, whatever it may catch."""
