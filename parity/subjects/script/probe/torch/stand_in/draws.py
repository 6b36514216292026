"""The GPU's random numbers.

They come from the CPU's generator, which activation checkpointing saves and the probe watches. Only
a seed that is for the GPU alone makes a second stream, so that it leaves the CPU's draws alone.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from parity.subjects.script.probe.torch import dropout_private
from parity.subjects.script.probe.torch.stand_in import callers, memory
from parity.subjects.script.probe.torch.stand_in.machine import Machine, is_gpu
from parity.subjects.script.probe.torch.stand_in.patching import Function, around

DRAWING = frozenset(
    """
    rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial
    poisson normal_ uniform_ kaiming_uniform_ bernoulli_ random_ exponential_
    """.split()  # noqa: SIM905
)
_SAVE_BOTH = ("torch.utils.checkpoint", "torch.random")


class Draws:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.own: torch.Generator | None = None
        """The second stream."""

    def install(self) -> None:
        functions = {
            "manual_seed": self.manual_seed,
            "manual_seed_all": self.manual_seed,
            "seed": lambda: None,
            "seed_all": lambda: None,
            "initial_seed": lambda: (self.own or torch.default_generator).initial_seed(),
            "get_rng_state": self.get_state,
            "get_rng_state_all": lambda: [self.get_state()] * self._machine.count(),
            "set_rng_state": self.set_state,
            "set_rng_state_all": lambda states: self.set_state(next(iter(states))),
        }
        for module in (torch.cuda, torch.cuda.random):
            vars(module).update(functions)
        torch.cuda.default_generators = _Generators(self)
        torch.Generator = _generator_class(self._machine)
        self._save_with_the_cpus()
        dropout_private.stand_in_generators.append(lambda: self._machine.in_use and self.own)

    def _save_with_the_cpus(self) -> None:
        """Checkpointing and `fork_rng` see no GPU, and save the CPU's state alone."""

        def get(plain: Function) -> torch.Tensor:
            state = plain()
            if self.own and sys._getframe(2).f_globals.get("__name__") in _SAVE_BOTH:
                state.of_the_gpu = self.own.get_state()
            return state

        def put(plain: Function, new_state: torch.Tensor) -> None:
            plain(new_state)
            if hasattr(new_state, "of_the_gpu"):
                self.own = torch.Generator().set_state(new_state.of_the_gpu)

        around(torch, "get_rng_state", get)
        around(torch, "set_rng_state", put)

    def manual_seed(self, seed: int) -> None:
        self.own = None
        if not callers.sees_gpus(sys._getframe(1)):  # `torch.manual_seed`, which seeds both
            return
        if int(seed) == torch.initial_seed():
            torch.default_generator.manual_seed(int(seed))
        else:
            self.own = torch.Generator().manual_seed(int(seed))

    def get_state(self, device: Any = "cuda") -> torch.Tensor:
        return (self.own or torch.default_generator).get_state()

    def set_state(self, new_state: torch.Tensor, device: Any = "cuda") -> None:
        """A state that a real GPU has saved means nothing to the CPU's generator."""
        self._machine.note("the GPU's random state")
        if new_state.numel() == torch.get_rng_state().numel():
            self.own = None
            torch.set_rng_state(new_state)

    def for_call(self, name: str, device: Any, arguments: Sequence[Any]) -> Any:
        """The context in which one of torch's functions is to run."""
        if self.own is None or name not in DRAWING:
            return contextlib.nullcontext()
        tensor = next((each for each in arguments if isinstance(each, torch.Tensor)), None)
        if device is not None or tensor is None:
            on_gpu = is_gpu(device)
        else:
            on_gpu = memory.is_on_gpu(tensor) if name.endswith("_") else bool(self._machine.in_use)
        return self.taken_from(self.own if on_gpu else None)

    @contextlib.contextmanager
    def taken_from(self, own: "torch.Generator | None") -> Iterator[None]:
        if own is None:
            yield
            return
        self._machine.note("the GPU's random state")
        before = torch.default_generator.get_state()
        torch.default_generator.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(before)


class _Generators:
    """`torch.cuda.default_generators`, and each generator in it."""

    def __init__(self, draws: Draws) -> None:
        self.get_state, self.set_state = draws.get_state, draws.set_state
        self.manual_seed = draws.manual_seed

    def __getitem__(self, index: int) -> "_Generators":
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())  # torch's compiler looks through them


def _generator_class(machine: Machine) -> type:
    plain = torch.Generator

    class Kind(type(plain)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, plain)

    class Generator(plain, metaclass=Kind):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            made = plain(machine.place(device))
            return made if cls is Generator else plain.__new__(cls, made.device)

        def __init__(self, device: Any = "cpu") -> None:
            pass

    return Generator
