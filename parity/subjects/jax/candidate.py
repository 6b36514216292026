"""The candidate: a training step on the devices of a mesh, each of which is read by itself."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from parity.core.arrays import identical, is_float
from parity.core.errors import in_a_sentence
from parity.core.holdings import CollectiveLog, Held
from parity.core.keys import Key
from parity.core.pieces import Piece, Value, stored_pieces
from parity.core.sides import Batch, Observation, Remarks, State, Trace
from parity.core.wording import listed
from parity.frameworks.jax import hlo
from parity.frameworks.jax.tensors import pieces
from parity.subjects.jax.layout import Layout
from parity.subjects.jax.passes import LOSS
from parity.subjects.jax.reference import running_on
from parity.subjects.jax.steps import OwnStep, Stepped
from parity.subjects.jax.trees import Arrays, Values

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_MOST_MOVES = 3
"""How often a step may move its variables before their places count as unsteady."""


class JaxCandidate:
    def __init__(
        self,
        step: Callable[[Values, Arrays], Stepped],
        layout: Layout,
        shardings: Mapping[Key, NamedSharding],
        start: State,
        batch: Batch,
        eager: bool,
        float64: bool,
    ) -> None:
        self._step, self._layout, self._asked = step, layout, shardings
        self._eager, self._float64, self._own = eager, float64, isinstance(step, OwnStep)
        self._inputs, self._batch, self._keys = layout.of_inputs(), batch, list(start)
        self._untraceable = ""

        def program(variables: list[jax.Array], inputs: list[jax.Array]) -> Stepped:
            values = dict(zip(self._keys, variables, strict=True))
            return step(values, dict(zip(self._inputs, inputs, strict=True)))

        self._program, self._jitted = program, jax.jit(program)
        self._values = self._placed(start, shardings)
        self._left_out: list[str] = []
        if self._own:
            self._settle(start)

    def state(self) -> Mapping[Key, Value]:
        return _pieces({key: self._values[key] for key in self._keys})

    def observe(self, batch: Batch) -> Observation[Value]:
        found = self._run(self._values, batch)
        gradients = {key.gradient: each for key, each in found.gradients.items()}
        return Observation(_pieces({LOSS: found.loss} | gradients))

    def step(self, batch: Batch) -> Trace:
        """Its loss is the one that `observe` gives."""
        self._values = self._run(self._values, batch).values
        return {}

    def remarks(self) -> Remarks:
        size, blocks = self._layout.mesh.size, math.prod(self._layout.blocks.values())
        notes, problems = [], []
        if self._left_out:
            problems.append(f"step= returns {listed(self._left_out)} on only some of the devices")
        gathered = False
        if self._own:
            split = {name for name, each in self._inputs.items() if not each.is_fully_replicated}
            log = self._log
            gathered = bool(log and split and {_input(name) for name in split} <= log.gathered)
            if log is None:
                notes.append(
                    f"step= can't be traced ({self._untraceable}), so it ran as it is written, "
                    "and nothing shows whether its devices share the work."
                )
        if gathered:
            notes.append("step= gathers every input whole, so the batch does not count as split.")
        if blocks == 1 < size and (self._own or not any(h.sharded for h in self.holdings())):
            notes.append(
                "Every device was given the whole batch. To split it, name a mesh axis `data`, or "
                "say shard_inputs=."
            )
        shares_batch = blocks == size > 1 and not gathered and not (self._own and not self._log)
        return Remarks(notes, problems, only_splits_batch=shares_batch)

    def holdings(self) -> list[Held]:
        found = []
        for key in self._keys:
            array = self._values[key]
            local = [tuple(shard.data.shape) for shard in _shards(array)]
            held = Held(key, tuple(array.shape), local)
            if not held.sharded and key.role != "slot":
                # How a split weight is used is XLA's choice, so that is read and not declared.
                lost = not self._asked[key].is_fully_replicated
                why = "step= returns it whole" if self._own else self._layout.why_whole()
                held = Held(key, held.shape, local, "split" if lost else None, why)
            found.append(held)
        return found

    def output_changes(self, batch: Batch, weight: Key, rank: int, training: bool) -> bool:
        """The loss is the only output."""
        clean = self._values[weight]
        parts = [shard.data for shard in _shards(clean)]
        poison = np.full(parts[rank].shape, np.nan if is_float(clean) else 1, clean.dtype)
        with running_on(self._layout.mesh, self._float64), jax.debug_nans(False):
            parts[rank] = jax.device_put(poison, _shards(clean)[rank].device)
            poisoned = jax.make_array_from_single_device_arrays(clean.shape, clean.sharding, parts)
            before, after = (
                [np.asarray(s.data) for s in _shards(self._run(values, batch).loss)]
                for values in (self._values, self._values | {weight: poisoned})
            )
        return not all(map(identical, before, after))

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        """Of the whole step, with the optimizer's."""
        return self._log

    @cached_property
    def _log(self) -> CollectiveLog | None:
        with running_on(self._layout.mesh, self._float64):
            try:
                lowered = self._jitted.lower(*self._arguments(self._values, self._batch))
            except _NEEDS_VALUES as error:
                self._untraceable = in_a_sentence(error)
                return None
            text = lowered.compile().as_text()
        parameters = {
            f"variables[{at}]": (key.name, self._values[key].size)
            for at, key in enumerate(self._keys)
        } | {
            f"inputs[{at}]": (_input(name), self._batch[name].size)
            for at, name in enumerate(self._inputs)
        }
        return hlo.collective_log(text, parameters)

    def _settle(self, start: State) -> None:
        """Start with each variable where the step leaves it, as it is from the second step on."""
        devices = set(self._layout.mesh.devices.flat)
        for _ in range(_MOST_MOVES):
            values, after = self._values, self._run(self._values, self._batch).values
            everywhere = [key for key in values if after[key].sharding.device_set == devices]
            self._left_out = [k.name for k in values if k.role == "weight" and k not in everywhere]
            moved = {
                key: after[key].sharding
                for key in everywhere
                if after[key].shape == values[key].shape
                and not after[key].sharding.is_equivalent_to(values[key].sharding, after[key].ndim)
            }
            if not moved:
                return
            self._values = values | self._placed({key: start[key] for key in moved}, moved)

    def _placed(self, state: State, shardings: Mapping[Key, Sharding]) -> Values:
        with running_on(self._layout.mesh, self._float64):
            return {key: jax.device_put(each, shardings[key]) for key, each in state.items()}

    def _arguments(self, values: Values, batch: Batch) -> tuple[list[jax.Array], list[jax.Array]]:
        inputs = [jax.device_put(batch[name], each) for name, each in self._inputs.items()]
        return [values[key] for key in self._keys], inputs

    def _run(self, values: Values, batch: Batch) -> Stepped:
        with running_on(self._layout.mesh, self._float64):
            arguments = self._arguments(values, batch)
            if not self._eager:
                try:
                    return self._jitted(*arguments)
                except _NEEDS_VALUES:
                    self._eager = True  # `remarks` says so
            found = self._program(*jax.tree.map(_copied, arguments))  # it may donate them
            return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jnp.asarray(a), found)


def _input(name: str) -> str:
    return Key.of_input(name).name


def _shards(array: jax.Array) -> list[jax.Shard]:
    return sorted(array.addressable_shards, key=lambda each: each.device.id)


def _copied(array: jax.Array) -> jax.Array:
    """Device by device, so that replicas that differ still do."""
    parts = [jax.device_put(np.array(each.data), each.device) for each in _shards(array)]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)


def _pieces(values: Values) -> dict[Key, list[Piece]]:
    return stored_pieces((key, pieces(each)) for key, each in values.items())
