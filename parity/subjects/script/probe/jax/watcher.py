"""Follows a jax script's marks, and records a step when its updates have been applied."""

import contextlib
import math
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

import jax
import numpy as np

from parity.core.arrays import eps_of, identical
from parity.core.errors import CaseError, summary_of
from parity.frameworks.jax.marks import Mark
from parity.judge.constants import SHRUNK_GRADIENT
from parity.judge.floors import distance
from parity.subjects.script.lines import Kind, Step, Tensor
from parity.subjects.script.probe.jax import kinds
from parity.subjects.script.probe.jax.given import Given, places_of
from parity.subjects.script.probe.jax.seen import Seen
from parity.subjects.script.probe.jax.step import Named, OpenStep
from parity.subjects.script.probe.jax.tape import Tape, dotted
from parity.subjects.script.probe.process import Process

_MOST_PASSES = 1024
_NO_LAYER = -1


class Watcher:
    def __init__(self, process: Process) -> None:
        self.process, self.given = process, Given(process)
        self._open, self._number = OpenStep(), 1
        self._tape: Tape | None = None
        self._last: tuple[Named, Named] | None = None
        """The weights before and after the last step."""
        self._has_dropout = False

    @property
    def is_in_charge(self) -> bool:
        return self.process.watched_by in ("", "jax")

    def saw_dropout(self) -> None:
        self._has_dropout = True

    def saw_program(self, narrowest: str, draws: bool) -> None:
        self._open.narrowest.add(narrowest)
        self._open.draws |= draws

    def saw(self, mark: Mark, arrays: Sequence[Seen]) -> None:
        if mark.kind == kinds.PASS and not self._open.passes and self._number == 1:
            self.process.begin_training()
        if mark.kind == kinds.PASS and self._open.gradients and len(self._open.passes) > 1:
            raise CaseError(
                "it updates its weights by hand. Only optax.apply_updates and "
                "equinox.apply_updates can be watched"
            )
        if len(self._open.passes) > _MOST_PASSES:
            raise CaseError(f"it took {_MOST_PASSES:,} gradients without applying an update")
        self._open.add(mark, arrays)
        if mark.kind == kinds.AFTER:
            self._end(self._open, dict(zip(mark.names, arrays, strict=True)))
            self._open, self._number = OpenStep(), self._number + 1

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """A failure of ours must not pass for a crash of the script's."""
        try:
            yield
        except CaseError as error:
            self._stop(str(error))
        except Exception as error:
            traceback.print_exc()
            self._stop(f"it could not be recorded: {summary_of(error)}")

    def _end(self, step: OpenStep, after: Named) -> None:
        self.process.watched_by = "jax"
        self._refuse_if_unfit(step)
        if self.process.given:
            step.before = _as_first_used(step)
        elif self.process.orders.reference:
            _refuse_other_weights(step)
        self._refuse_unless_it_follows(step.before)
        tape = self._tape = self._tape or Tape(
            self.process, step.devices, step.before, step.buffers
        )
        self._write_variables(tape, step)
        self._write_passes(tape, step)
        tape.add_step(self._summary(tape, step, after), jax.default_backend())
        self._last = step.before, after
        if self._number >= self.process.orders.steps:
            for name, number in tape.weights.items():
                tape.write_cut(Tensor(kind="value", step=self._number + 1, of=number), after[name])
            self._stop()

    def _refuse_if_unfit(self, step: OpenStep) -> None:
        if jax.process_count() > 1:
            raise CaseError("a jax script can be watched only in one process")
        if not (step.passes and step.gradients):
            raise CaseError(
                "it applies updates that did not come from jax.grad or jax.value_and_grad through "
                "one optax optimizer, as with jax.vjp or with a second optimizer"
            )
        if _shapes(step.gradients) != _shapes(step.before):
            raise CaseError(
                "its optimizer gets other names or shapes than the weights have to which the "
                "updates are applied"
            )
        if self.process.orders.reference and len(step.devices) > 1:
            raise CaseError(f"a jax reference must have one device, not {len(step.devices)}")

    def _refuse_unless_it_follows(self, weights: Named) -> None:
        if not self._last:
            return
        before, after = self._last
        if _shapes(weights) != _shapes(after):
            raise CaseError("it trains several models in turn, and only one can be watched")
        if _are_same(weights, after):
            return
        if _are_same(weights, before):
            raise CaseError(
                f"it throws away the weights that step {self._number - 1} gives. If that is a "
                "warm-up for the compiler, turn it off"
            )
        if self.process.orders.float64 and any(map(_fits_float32, weights.values())):
            raise CaseError("its weights are copied or changed between its compiled steps")

    def _write_variables(self, tape: Tape, step: OpenStep) -> None:
        assert step.gradients is not None
        for name, number in tape.weights.items():
            tape.write_cut(self._line("value", number), own := step.before[name])
            tape.write_cut(self._line("gradient", number), step.gradients[name])
            if (
                start := self.given.value("start", self._number, number, own.on().dtype)
            ) is not None:
                tape.write_given(self._line("start", number), start)
        for name in tape.buffers.keys() & step.buffers.keys():
            tape.write_cut(self._line("value", tape.buffers[name]), step.buffers[name])
            given = self.process.given
            if given and self._number == 1 and given.find("start", 1, tape.buffers[name]):
                raise CaseError(f"the sides draw other values for {dotted(name)}: seed them alike")
        for weight, name, seen in step.slots():
            tape.write_cut(self._line("slot", tape.weights[weight], dotted(name)), seen)

    def _write_passes(self, tape: Tape, step: OpenStep) -> None:
        for number, batch in enumerate(step.batches, 1):
            # Rows with noise in them can't be found in the other side's.
            for name, seen in () if step.draws else batch.inputs.items():
                tape.write_whole(self._line("input", 0, f":{dotted(name)}", number), seen)
            calls: Counter[str] = Counter()
            for layer, outputs in batch.outputs:
                calls[layer] += 1
                for name, seen in outputs.items():
                    line = self._line(
                        "output", tape.layer(layer), name and f":{dotted(name)}", number
                    )
                    line.call = calls[layer]
                    tape.write_whole(line, seen)
        if not any(each.shape for each in step.losses):  # under vmap, how they add up is unknown
            for number, loss in enumerate(step.losses, 1):
                tape.write_whole(self._line("loss", number), loss)

    def _summary(self, tape: Tape, step: OpenStep, after: Named) -> Step:
        weights, in_float64 = list(tape.weights.values()), self.process.orders.float64
        narrowest = max(filter(None, step.narrowest), key=eps_of, default="")
        inputs = [each for batch in step.batches for each in batch.inputs.values()]
        counts = (seen for _, name, seen in step.slots() if name.endswith("mini_step"))
        starts = (
            self.given.value("start", self._number, n, a.on().dtype)
            for n, a in enumerate(after.values())
        )
        pairs = zip(starts, step.before.values(), after.values(), strict=True)
        is_still = all(identical(b.on() if s is None else s, a.on()) for s, b, a in pairs)
        return Step(
            step=self._number,
            batches=list(range(1, len(step.batches) + 1)),
            called=list(tape.layers.values()),
            reached=weights,
            optimizers=dict.fromkeys(weights, "optax"),
            # optax does not show its rate. A warm-up from 0 has to be waited out all the same.
            settings={number: {"learning_rate": 0.0} for number in weights if is_still},
            random=[_NO_LAYER] if step.draws else [],
            shrunk=_shrunk(step),
            autocast="" if in_float64 or narrowest == "float32" else narrowest,
            casts=[narrowest] if in_float64 and narrowest else [],
            traced=True,
            splits_batch=any(each.is_split for each in inputs),
            keeps_all=self._has_dropout,
            held_back=next((int(each.on().max()) for each in counts), 0),
        )

    def _line(self, kind: Kind, of: int, part: str = "", batch: int = 0) -> Tensor:
        return Tensor(kind=kind, step=self._number, of=of, part=part, batch=batch)

    def _stop(self, problem: str = "") -> NoReturn:
        if not self._tape:
            self.process.writer("jax", None)
        self.process.finish(problem)
        self.process.stop()


def _weights_of_passes(step: OpenStep) -> list[Named]:
    """Under the names of those that are updated."""
    names, shapes = list(step.before), dict(enumerate(each.shape for each in step.before.values()))
    return [{names[n]: own[at] for n, at in places_of(shapes, own).items()} for own in step.passes]


def _as_first_used(step: OpenStep) -> Named:
    """The script's own weights. NNX keeps those that a pass was given, and then updates them."""
    used = next(each for each in _weights_of_passes(step) if len(each) == len(step.before))
    is_cast = any(each.on().dtype != step.before[name].on().dtype for name, each in used.items())
    return step.before if is_cast else used


def _refuse_other_weights(step: OpenStep) -> None:
    """The reference is given the candidate's weights at each mark that has their shapes."""
    passes = _weights_of_passes(step)
    pairs = ((each.on(), step.before[name].on()) for own in passes for name, each in own.items())
    is_same = all(identical(used, stepped.astype(used.dtype)) for used, stepped in pairs)
    if not (is_same and any(len(each) == len(step.before) for each in passes)):
        raise CaseError(
            "it takes gradients at other weights than those that it updates, so it can't be given "
            "the candidate's"
        )


def _shrunk(step: OpenStep) -> bool | None:
    """Between `jax.grad` and the optimizer. How several passes are added up is not seen."""
    if len(step.passes) > 1 or step.gradients is None:
        return None
    return _norm(step.gradients.values()) < SHRUNK_GRADIENT * _norm(step.passed)


def _norm(arrays: Iterable[Seen]) -> float:
    return math.hypot(*(distance(each.on()).two for each in arrays))


def _shapes(arrays: Named) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, each.shape) for name, each in arrays.items()]


def _are_same(ours: Named, theirs: Named) -> bool:
    return all(identical(each.on(), theirs[name].on()) for name, each in ours.items())


def _fits_float32(seen: Seen) -> bool:
    array = seen.on()
    return bool(array.any()) and np.array_equal(array, array.astype(np.float32))
