"""The candidate: a training step on the devices of a mesh, each of which is read by itself."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from parity.core.arrays import identical, is_float
from parity.core.errors import in_a_sentence
from parity.core.holdings import CollectiveLog, Holding
from parity.core.keys import Key
from parity.core.pieces import Piece, Value, stored_pieces
from parity.core.sides import Batch, Observation, Remarks, State, Trace
from parity.core.wording import listed
from parity.frameworks.jax import exact as widening
from parity.frameworks.jax import hlo
from parity.frameworks.jax.tensors import pieces, shards_of, with_shards
from parity.frameworks.jax.trees import Arrays, Values
from parity.subjects.jax.checkpoints import CheckpointHooks
from parity.subjects.jax.layout import Layout
from parity.subjects.jax.passes import LOSS
from parity.subjects.jax.reference import running_on
from parity.subjects.jax.steps import OwnStep, Stepped

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_TO_ONE_DEVICE = "it moves arrays to one device, which jax.jit would ignore"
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
        exact: bool = False,
        outputs: Callable[[Values, Arrays], Values] | None = None,
        hooks: CheckpointHooks | None = None,
    ) -> None:
        """`outputs` are the layers'. They have their own program, so the step is as written."""
        self._hooks = hooks
        self._outputs = outputs and jax.jit(widening.of_pytrees(outputs) if exact else outputs)
        self._step, self._layout, self._asked = step, layout, shardings
        self._eager, self._float64, self._own = eager, float64, isinstance(step, OwnStep)
        self._inputs, self._batch, self._keys = layout.of_inputs(), batch, list(start)

        def program(variables: list[jax.Array], inputs: list[jax.Array]) -> Stepped:
            values = dict(zip(self._keys, variables, strict=True))
            return step(values, dict(zip(self._inputs, inputs, strict=True)))

        self._program = widening.of_pytrees(program) if exact else program
        self._jitted = jax.jit(self._program)
        self._values = self._placed(start, shardings)
        self._left_out: list[str] = []
        self._as_written = self._why_not_jitted() if self._own else ""
        if self._own:
            self._settle(start)

    def state(self) -> Mapping[Key, Value]:
        return _pieces({key: self._values[key] for key in self._keys})

    def observe(self, batch: Batch) -> Observation[Value]:
        found = self._run(self._values, batch)
        gradients = {key.gradient: each for key, each in found.gradients.items()}
        with running_on(self._layout.mesh, self._float64):
            inputs = dict(zip(self._inputs, self._arguments(self._values, batch)[1], strict=True))
            outputs = dict(self._outputs(self._values, inputs)) if self._outputs else {}
        return Observation(_pieces(outputs | {LOSS: found.loss} | gradients))

    def step(self, batch: Batch) -> Trace:
        """Its loss is the one that `observe` gives."""
        self._values = self._run(self._values, batch).values
        return {}

    def save(self, folder: Path) -> None:
        assert self._hooks
        with running_on(self._layout.mesh, self._float64):
            self._hooks.save(self._values, folder)

    def restore(self, folder: Path) -> None:
        assert self._hooks
        with running_on(self._layout.mesh, self._float64):
            loaded = self._hooks.load(self._values, folder)
            self._values = {
                key: jax.device_put(loaded[key], each.sharding)
                for key, each in self._values.items()
            }

    @property
    def unproven(self) -> str:
        """Why nothing shows that the devices share the work, if the batch is all that is split."""
        only_batch = self._layout.a_block_each and not self._split_weights()
        return self._as_written if only_batch and not self._left_out else ""

    def remarks(self) -> Remarks:
        layout, notes, problems = self._layout, [], []
        if self._left_out:
            problems.append(f"step= returns {listed(self._left_out)} on only some of the devices")
        if self._as_written:
            notes.append(
                f"step= ran as it is written, with no log of collectives: {self._as_written}."
            )
        split, log = self._split_weights(), self._log
        shares_batch = math.prod(layout.blocks.values()) > 1
        if shares_batch and self._gathers_batch():
            shares_batch = False
            notes.append("step= gathers the batch whole before any weight meets it.")
        elif not shares_batch and layout.mesh.size > 1 and (self._own or not split):
            notes.append(
                "Every device was given the whole batch. To split it, name a mesh axis `data`, or "
                "say shard_inputs=."
            )
        if split and log and split <= log.gathered and not shares_batch:
            notes.append("Every split weight is gathered whole, so only its storage is sharded.")
        if split and (idle := layout.idle_axes([a.sharding for a in self._values.values()])):
            notes.append(f"No input or variable is split along the mesh axis {listed(idle)}.")
        return Remarks(notes, problems, only_splits_batch=shares_batch and layout.a_block_each)

    def holdings(self) -> list[Holding]:
        found = []
        for key in self._keys:
            array = self._values[key]
            local = [tuple(shard.data.shape) for shard in shards_of(array)]
            held = Holding(key, tuple(array.shape), local)
            if not held.sharded and key.role != "slot":
                # How a split weight is used is XLA's choice, so that is read and not declared.
                lost = not self._asked[key].is_fully_replicated
                why = "step= returns it whole" if self._own else self._layout.why_whole()
                held = Holding(key, held.shape, local, "split" if lost else None, why)
            found.append(held)
        return found

    def output_changes(self, batch: Batch, weight: Key, rank: int, training: bool) -> bool:
        """The loss is the only output."""
        clean = self._values[weight]
        parts = [shard.data for shard in shards_of(clean)]
        parts[rank] = np.full(parts[rank].shape, np.nan if is_float(clean) else 1, clean.dtype)
        with running_on(self._layout.mesh, self._float64), jax.debug_nans(False):
            poisoned = with_shards(clean, parts)
            before, after = (
                [np.asarray(s.data) for s in shards_of(self._run(values, batch).loss)]
                for values in (self._values, self._values | {weight: poisoned})
            )
        return not all(map(identical, before, after))

    def collectives(self, batch: Batch) -> CollectiveLog | None:
        """Of the whole step, with the optimizer's."""
        return self._log

    @cached_property
    def _text(self) -> str:
        """Of the compiled step."""
        with running_on(self._layout.mesh, self._float64):
            arguments = self._arguments(self._values, self._batch)
            return self._jitted.lower(*arguments).compile().as_text() or ""

    @cached_property
    def _log(self) -> CollectiveLog | None:
        if self._as_written:
            return None
        parameters = {
            f"variables[{at}]": (key.name, self._values[key].size)
            for at, key in enumerate(self._keys)
        }
        return hlo.collective_log(self._text, parameters)

    def _gathers_batch(self) -> bool:
        if not self._own or self._as_written:
            return False
        inputs = enumerate(self._inputs.values())
        split = {f"inputs[{at}]" for at, each in inputs if not each.is_fully_replicated}
        weights = {f"variables[{at}]" for at, key in enumerate(self._keys) if key.role == "weight"}
        return not hlo.shares_batch(self._text, split, weights)

    def _split_weights(self) -> set[str]:
        return {h.key.name for h in self.holdings() if h.sharded and h.key.role != "slot"}

    def _why_not_jitted(self) -> str:
        """Empty if `jax.jit` leaves the user's step as it is."""
        with running_on(self._layout.mesh, self._float64):
            try:
                traced = self._jitted.trace(*self._arguments(self._values, self._batch))
            except _NEEDS_VALUES as error:
                return f"it can't be traced ({in_a_sentence(error)})"
        moves = [each for each in traced.jaxpr.eqns if each.primitive.name == "device_put"]
        targets = [target for each in moves for target in each.params["devices"]]
        if self._layout.mesh.size > 1 and any(map(_is_one_device, targets)):
            return _TO_ONE_DEVICE
        return ""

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
        # Under a context mesh, jax refuses to compute on fewer devices than that has.
        mesh = None if self._as_written == _TO_ONE_DEVICE else self._layout.mesh
        with running_on(mesh, self._float64):
            arguments = self._arguments(values, batch)
            if not self._eager and not self._as_written:
                return self._jitted(*arguments)
            found = self._program(*jax.tree.map(_copied, arguments))  # it may donate them
            return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jnp.asarray(a), found)


def _is_one_device(target: object) -> bool:
    return isinstance(target, jax.Device) or getattr(target, "num_devices", 0) == 1


def _copied(array: jax.Array) -> jax.Array:
    """Device by device, so that replicas that differ still do."""
    return with_shards(array, [each.data for each in shards_of(array)])


def _pieces(values: Values) -> dict[Key, list[Piece]]:
    return stored_pieces((key, pieces(each)) for key, each in values.items())
