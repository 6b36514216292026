"""Follows the calls of a Keras model's training function, which runs without a compiler here."""

import contextlib
import inspect
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import keras
import numpy as np

from parity import frameworks
from parity.calibrate.nudges import nudged
from parity.core.arrays import eps_of, is_float, is_whole
from parity.core.errors import summary_of
from parity.frameworks.keras.capture import named_leaves, wrapped_calls
from parity.frameworks.keras.names import slots_by_key
from parity.frameworks.keras.private import takes_training
from parity.judge.constants import SHRUNK_GRADIENT
from parity.judge.floors import distance
from parity.subjects.script.lines import Dropout, Kind, Step, Tensor
from parity.subjects.script.probe.keras import BEFORE_ACTIVATION, trainer_private
from parity.subjects.script.probe.keras.tape import Tape, array_of
from parity.subjects.script.probe.nudging import given_for
from parity.subjects.script.probe.process import Process

Function = Callable[..., Any]
MOST_BATCHES = 1024
_SETTINGS = ("weight_decay", "beta_1", "beta_2", "epsilon", "momentum", "rho", "nesterov")


class _Replica(threading.local):
    """Under tf.distribute, each replica has a thread, and they take turns."""

    def __init__(self) -> None:
        self.depth = self.batch = 0
        self.roots: set[int] = set()
        self.calls: Counter[int] = Counter()
        self.variables: list[Any] = []


class Watcher:
    def __init__(self, process: Process) -> None:
        self._process, self._model = process, None
        self._tape: Tape | None = None
        self._step, self._is_open, self._training = Step(step=0), False, False
        self._replica, self._losses = _Replica(), 0
        self._sums: dict[tuple[Kind, int], np.ndarray] = {}
        """Each gradient, over the replicas: tf.distribute adds them up after they are clipped."""
        self._optimizers: dict[int, Any] = {}
        self._rates: dict[int, list[float]] = {}
        """By layer, those of the dropout that has been turned off."""

    @property
    def redraws(self) -> bool:
        return self._process.orders.redrawn

    def train(self, model: Any, function: Function, *args: Any) -> Any:
        """On jax the variables' values are the first argument, and the second result."""
        stateless = keras.backend.backend() == "jax"
        state = [list(each) for each in args[0]] if stateless else None
        self._guarded(self._begin, model, state)
        assert self._tape
        self._training, self._replica = True, _Replica()
        try:
            layers = [(str(number), each) for number, (_, each) in enumerate(self._tape.layers)]
            with wrapped_calls(layers, self._call):
                result = function(*((tuple(state), *args[1:]) if state else args))
        finally:
            self._training = False
        if self._sums:
            self._guarded(self._end, model, result[1] if stateless else None)
        return result

    def loss(self, value: Any) -> None:
        if self._training and self._tape:
            self._losses += 1
            line = Tensor(kind="loss", step=self._step.step, of=self._losses)
            self._tape.first.add_array(line, self._guarded(array_of, value))

    def applying(self, optimizer: Any, variables: list[Any]) -> None:
        self._replica.variables, self._replica.roots = variables, set()

    def clip(self, optimizer: Any, function: Function, gradients: list[Any]) -> list[Any]:
        clipped = list(function(gradients))
        if self._training and trainer_private.completes_a_step(optimizer):
            return list(self._guarded(self._gradients, optimizer, gradients, clipped))
        return clipped

    def _begin(self, model: Any, state: Any) -> None:
        self._process.watched_by = "keras"
        if problem := trainer_private.why_unsupported(model):
            self._stop(problem)
        if not self._tape:
            self._model, self._tape = model, Tape(self._process, model, _values(model, state))
        if model is not self._model:
            self._stop("it trains several Keras models in turn, and only one can be watched")
        if len(self._step.batches) > MOST_BATCHES:
            self._stop(f"it took {MOST_BATCHES:,} batches without an optimizer's step")
        if self._is_open:
            return
        if not self._step.step:
            self._process.begin_training()
        self._is_open = True
        self._step, self._losses = Step(step=self._step.step + 1, shrunk=False, uncompiled=True), 0
        self._rates |= trainer_private.turn_dropout_off([each for _, each in self._tape.layers])
        self._step.dropout, self._step.dropouts = bool(self._rates), []
        self._step.devices = self._tape.devices
        self._step.idle_patterns, self._step.idle_layout = trainer_private.idle_patterns(model)
        values = _values(model, state)
        for number, (key, variable) in enumerate(self._tape.variables.items()):
            self._tape.write(self._line("value", number), values[id(variable)])
            line, nudge = self._line("start", number), self._process.orders.nudge
            if (
                given := given_for(self._process, line, nudge * (key.role == "weight"))
            ) is not None:
                _assign(model, state, variable, given := given.astype(variable.dtype))
                self._tape.first.add_array(line, given)

    def _end(self, model: Any, state: Any) -> None:
        assert self._tape
        tape, step, values = self._tape, self._step, _values(model, state)
        for (kind, number), total in self._sums.items():
            tape.write(self._line(kind, number), total)
        for optimizer in self._optimizers.values():
            for key, slot in slots_by_key(optimizer, tape.variables).items():
                if key.weight and key.part != "gradient_accumulator":
                    number = tape.ids[id(tape.variables[key.owner])]
                    tape.write(self._line("slot", number, key.part), values.get(id(slot), slot))
        step.called, step.reached = list(range(len(tape.layers))), sorted(step.optimizers)
        tape.add(step)
        self._sums, self._is_open = {}, False
        if step.step >= self._process.orders.steps:
            for address, number in tape.ids.items():
                tape.write(Tensor(kind="value", step=step.step + 1, of=number), values[address])
            self._stop()

    def _call(self, name: str, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        replica, layer = self._replica, int(name)
        if trainer_private.is_symbolic():
            return call(*args, **kwargs)
        if not replica.depth:
            self._guarded(self._inputs, layer, args, kwargs)
        replica.depth += 1
        try:
            with self._showing_activation(layer):
                output = call(*args, **kwargs)
        finally:
            replica.depth -= 1
        replica.calls[layer] += 1
        assert self._tape and self._step.dropouts is not None
        if kwargs.get("training", not takes_training(self._tape.layers[layer][1])):
            for rate in self._rates.get(layer, ()):
                self._step.dropouts.append(Dropout(layers=[layer], batch=replica.batch, rate=rate))
        return self._guarded(self._outputs, layer, output)

    @contextlib.contextmanager
    def _showing_activation(self, layer: int) -> Iterator[None]:
        """Records what the activation of a dense layer or a convolution is given."""
        assert self._tape
        owner = self._tape.layers[layer][1]
        plain = vars(owner).get("activation")
        is_applied = inspect.isfunction(plain) and plain is not keras.activations.linear
        if not (plain and is_applied and trainer_private.is_one_product(owner)):
            yield
            return

        def activation(x: Any) -> Any:
            if self._tape and (array := self._guarded(_concrete, x)) is not None:
                line = self._line("output", layer, BEFORE_ACTIVATION, self._replica.batch)
                line.call = self._replica.calls[layer] + 1
                self._tape.first.add_array(line, array)
            return plain(x)

        vars(owner)["activation"] = activation
        try:
            yield
        finally:
            vars(owner)["activation"] = plain

    def _inputs(self, layer: int, args: Any, kwargs: Any) -> None:
        assert self._tape
        replica, step = self._replica, self._step
        if not replica.roots or layer in replica.roots:
            step.batches.append(len(step.batches) + 1)
            replica.batch, replica.roots, replica.calls = step.batches[-1], set(), Counter()
            for part, leaf in named_leaves("", [*args, kwargs]):
                if keras.ops.is_tensor(leaf) or isinstance(leaf, np.ndarray):
                    line = self._line("input", layer, part, replica.batch)
                    self._tape.first.add_array(line, array_of(leaf))
        replica.roots.add(layer)
        step.roots = sorted({*step.roots, layer})

    def _outputs(self, layer: int, output: Any) -> Any:
        assert self._tape
        replica, orders, leaves = self._replica, self._process.orders, list[Any]()
        for part, leaf in named_leaves("", output):
            if keras.ops.is_tensor(leaf) and (array := _concrete(leaf)) is not None:
                if orders.rounds and is_float(array) and not is_whole(array):
                    seed = (orders.draw * 1009 + layer) * 1009 + len(leaves)
                    moved = nudged({0: array}, [0], eps_of(array.dtype), seed)[0]
                    shift = np.nan_to_num(moved - array, posinf=0, neginf=0)
                    leaf, array = (
                        leaf + keras.ops.convert_to_tensor(shift, leaf.dtype),
                        array + shift,
                    )
                line = self._line("output", layer, part, replica.batch)
                line.call = replica.calls[layer]
                self._tape.first.add_array(line, array)
            leaves.append(leaf)
        return keras.tree.pack_sequence_as(output, leaves) if orders.rounds else output

    def _gradients(self, optimizer: Any, unclipped: list[Any], clipped: list[Any]) -> list[Any]:
        assert self._tape
        self._optimizers[id(optimizer)], step = optimizer, self._step
        clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
        settings = {name: getattr(optimizer, name, None) for name in _SETTINGS}
        settings["learning_rate"] = float(array_of(frameworks.unwrapped(optimizer.learning_rate)))
        for at, variable in enumerate(self._replica.variables):
            if (number := self._tape.ids.get(id(variable))) is None or clipped[at] is None:
                continue
            step.optimizers[number] = type(optimizer).__name__
            step.settings[number] = {
                k: v for k, v in settings.items() if isinstance(v, int | float)
            }
            arrays: dict[Kind, np.ndarray] = {"gradient": array_of(clipped[at])}
            if clips:
                arrays["unclipped"] = array_of(unclipped[at])
                sizes = [distance(each).two for each in arrays.values()]
                step.shrunk = step.shrunk or sizes[0] < SHRUNK_GRADIENT * sizes[1]
            for kind, array in arrays.items():
                earlier = self._sums.get((kind, number))
                self._sums[kind, number] = array if earlier is None else earlier + array
            nudge = self._process.orders.nudge and eps_of("float32")
            given = given_for(self._process, self._line("gradient", number), nudge)
            if given is not None and not hasattr(clipped[at], "dense_shape"):
                clipped[at] = keras.ops.convert_to_tensor(given, variable.dtype)
        return clipped

    def _line(self, kind: Kind, of: int, part: str = "", batch: int = 0) -> Tensor:
        return Tensor(kind=kind, step=self._step.step, of=of, part=part, batch=batch)

    def _guarded(self, function: Function, *args: Any) -> Any:
        """A failure of ours must not pass for a crash of the script's."""
        try:
            return function(*args)
        except Exception as error:
            traceback.print_exc()
            self._stop(f"it could not be recorded: {summary_of(error)}")

    def _stop(self, problem: str = "") -> NoReturn:
        if not self._tape:
            self._process.writer(keras.backend.backend(), None)
        self._process.finish(problem)
        self._process.stop()


def _concrete(tensor: Any) -> np.ndarray | None:
    """None inside a loop's or a branch's body, which is traced even without a compiler."""
    try:
        return array_of(tensor)
    except (TypeError, AttributeError, NotImplementedError):
        return None


def _groups(model: Any) -> list[list[Any]]:
    """In the order of jax's state."""
    return [model.trainable_variables, model.non_trainable_variables, model.optimizer.variables]


def _values(model: Any, state: Any) -> dict[int, Any]:
    if state is None:
        return {id(each): each for each in model.weights}
    pairs = zip(_groups(model), state, strict=False)
    return {id(v): value for group, values in pairs for v, value in zip(group, values, strict=True)}


def _assign(model: Any, state: Any, variable: Any, array: np.ndarray) -> None:
    if state is None:
        variable.assign(array)
    for group, values in zip(_groups(model), state or (), strict=False):
        for at in (at for at, each in enumerate(group) if each is variable):
            values[at] = keras.ops.convert_to_tensor(array, variable.dtype)
