"""Measures the floors of a reference function, from other calls of it alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from parity.functions.calling import Caller, brief, cast
from parity.functions.noise import Noise, floors, scale_of
from parity.jobs import Job
from parity.judge.floors import Floor, distance, in_any_order, nudged
from parity.judge.verdict import listed
from parity.running.sides import Arrays
from parity.trace import eps_of, is_float, widened

Outputs = Mapping[str, np.ndarray | None]

# With n draws, the odds that a lone number's rounding exceeds 4 times the largest of them are
# about 1e-2 for 3, 2e-4 for 8 and 1e-6 for 16. Tensors of many entries average that luck out.
_DRAWS = 8
_DRAWS_IF_FEW_ENTRIES = 16
_FEW_ENTRIES = 64

# A large function always has some value within 64 eps of a tie, so later tries ask for less room.
_TIE_REACHES = (64, 64, 64, 16, 16, 16, 16, 4, 4, 4, 4, 4)
_OFF_THE_TIE = 1e-3


@dataclass(frozen=True)
class Calibrated:
    arrays: Arrays
    """The inputs on which both sides are to be judged."""
    outputs: Outputs
    floors: Mapping[str, Floor] = field(default_factory=dict)
    twin: Outputs | None = None
    notes: list[str] = field(default_factory=list)


def calibrate(job: Job, reference: Caller, arrays: Arrays, names: Collection[str]) -> Calibrated:
    """`names` are the inputs that may be nudged."""
    outputs: Outputs = reference(arrays)
    if job.atol is not None or job.rtol is not None:
        return Calibrated(arrays, outputs)
    scale = max((distance(each).largest for each in arrays.values() if is_float(each)), default=0.0)
    probe = _Probe(reference, names, eps_of(job.dtype), job.seed_for("nudges"), scale)
    notes = []
    noise, typical = probe.draws(arrays, outputs)
    again = reference(arrays)  # threads alone may change the last bits
    if unsteady := [
        name
        for name in typical
        if _apart(outputs[name], again.get(name)).two > 64 * noise[name].eps * noise[name].size.two
    ]:
        notes.append(
            f"Two calls of the reference with the same inputs and seed gave different values of "
            f"{listed(unsteady)}, which widens the floor."
        )
    elif names and probe.eps < 1e-4:
        typical = probe.without_jumps(arrays, noise, typical)
        if tied := probe.ties(arrays, outputs, typical, _TIE_REACHES[0], 0):
            remedy = "No inputs nearby are free of ties, so a jump may set the floor or the gap."
            if clear := probe.off_the_ties(arrays, typical):
                arrays, outputs = clear
                noise, _ = probe.draws(arrays, outputs)
                remedy = f"Both sides got float inputs moved off it, by {_OFF_THE_TIE:.1%} at most."
            notes.append(
                f"The reference's {listed(tied)} jumped under a small nudge, as at a tie in ReLU, "
                f"max or top-k. {remedy}"
            )

    twin, objection = probe.twin(arrays, outputs, noise)
    if twin is None:
        instead = "nudges set the floor" if names else "the floor is eps times the reference"
        notes.append(f"The float64 twin is not used, so {instead}: {objection}.")
    else:
        noise = {
            name: replace(
                each,
                twin_gap=_apart(outputs[name], twin[name]),
                twin_size=distance(np.asarray(twin[name])),
            )
            for name, each in noise.items()
        }
        if noise and not names:
            notes.append(
                "The inputs hold only whole numbers and are not nudged, so only the dtypes of its "
                "outputs show that the twin is float64."
            )
    order = max((in_any_order(each.shape) for each in arrays.values()), default=0.0)
    return Calibrated(arrays, outputs, floors(noise, scale, order), twin, notes)


@dataclass(frozen=True)
class _Probe:
    reference: Caller
    names: Collection[str]
    eps: float
    seed: int
    scale: float
    """The largest entry of the inputs."""

    def nudge(self, arrays: Arrays, size: float, draw: int) -> Arrays:
        return nudged(arrays, self.names, size, self.seed + draw)

    def shift(self, arrays: Arrays, attempt: int) -> Arrays:
        """Unlike a nudge, it moves no two entries alike, so equal ones come apart."""
        rng = np.random.default_rng([self.seed, attempt])
        return {
            name: np.asarray(a * (1 + _OFF_THE_TIE * rng.uniform(-1, 1, a.shape)), a.dtype)
            if name in self.names
            else a
            for name, a in arrays.items()
        }

    def draws(self, arrays: Arrays, outputs: Outputs) -> tuple[dict[str, Noise], dict[str, float]]:
        """Each float output's noise, and how far a nudge that crosses no tie moves an entry."""
        noise = {name: Noise.of(each, self.eps) for name, each in _floats(outputs).items()}
        # In 16 bits every nudge crosses some ties, and those are few in number too.
        few = self.eps > 1e-4 or any(each.entries < _FEW_ENTRIES for each in noise.values())
        moves: dict[str, list[float]] = {name: [] for name in noise}
        for draw in range((_DRAWS_IF_FEW_ENTRIES if few else _DRAWS) if self.names else 0):
            other = self.reference(self.nudge(arrays, self.eps, draw))
            for name, each in noise.items():
                move = _apart(outputs[name], other.get(name))
                noise[name] = replace(each, nudges=each.nudges | move)
                moves[name].append(move.largest)
        # A true zero is all rounding, which jumps about with or without a tie.
        scale = scale_of(noise.values(), self.scale)
        typical = {
            name: max(_low(moves[name]), each.eps * each.size.largest)
            for name, each in noise.items()
            if not each.is_zero(scale)
        }
        return noise, typical

    def without_jumps(
        self, arrays: Arrays, noise: Mapping[str, Noise], typical: dict[str, float]
    ) -> dict[str, float]:
        """Right on many ties every nudge crosses one, so large moves are measured again nearby."""
        if all(move < 256 * self.eps * noise[name].size.largest for name, move in typical.items()):
            return typical
        moved = self.shift(arrays, 0)
        _, nearby = self.draws(moved, self.reference(moved))
        return {name: min(move, nearby.get(name, move)) for name, move in typical.items()}

    def ties(
        self, arrays: Arrays, outputs: Outputs, typical: Mapping[str, float], reach: int, draw: int
    ) -> list[str]:
        """The outputs that jump within `reach` eps. Opposite nudges cancel in a smooth one."""
        up, down = (
            self.reference(self.nudge(arrays, sign * reach * self.eps, 100 + draw))
            for sign in (1, -1)
        )
        tied = []
        for name, value in outputs.items():
            a, b = up.get(name), down.get(name)
            if value is None or a is None or b is None:
                continue
            if not a.shape == b.shape == value.shape:
                tied.append(name)
            elif is_float(value):
                with np.errstate(invalid="ignore"):
                    bend = distance(widened(a) + widened(b), 2 * widened(value)).largest
                if bend > 256 * typical.get(name, np.inf):
                    tied.append(name)
            elif np.any(a != value) or np.any(b != value):
                tied.append(name)
        return tied

    def off_the_ties(
        self, arrays: Arrays, typical: Mapping[str, float]
    ) -> tuple[Arrays, Outputs] | None:
        for attempt, reach in enumerate(_TIE_REACHES, 1):
            moved = self.shift(arrays, attempt)
            outputs = self.reference(moved)
            if not self.ties(moved, outputs, typical, reach, attempt):
                return moved, outputs
        return None

    def twin(
        self, arrays: Arrays, outputs: Outputs, noise: Mapping[str, Noise]
    ) -> tuple[Outputs | None, str]:
        """The reference's outputs in float64, or the reason why they can't be trusted."""
        wide = cast(arrays, "float64")
        try:
            twin = self.reference(wide, float64=True)
            near, far = (
                self.reference(self.nudge(wide, size, 0), float64=True) if self.names else twin
                for size in (1e-10, 1e-7)
            )
        except Exception as error:
            return None, f"in float64 the reference raises {brief(error)}"

        random = _changed(outputs, self.reference(arrays, reseed=1))
        scale = scale_of(noise.values(), self.scale)
        for name, each in noise.items():
            ours, value = outputs[name], twin.get(name)
            if value is None or ours is None or value.shape != ours.shape:
                return None, f"in float64 the reference gives no {name} of that shape"
            if eps_of(value.dtype if is_float(value) else "float32") > 1e-15:
                return None, f"on float64 inputs {name} is {value.dtype}"
            rounding = each.floor.two if each.size.largest else each.eps * scale * value.size**0.5
            # Whatever passes through float32 on the way does not feel the smaller nudge.
            slow, fast = _apart(value, near.get(name)).two, _apart(value, far.get(name)).two
            if abs(1e3 * slow - fast) > 1e-3 * fast + 1e-11 * rounding / each.eps:
                return None, f"part of {name} is computed in a narrower type"
            gap = distance(ours, value).two
            if gap > 16 * rounding and (name in random or gap > each.eps**0.5 * each.size.two):
                return (
                    None,
                    f"its {name} is further off than rounding, as with other random numbers",
                )
        return twin, ""


def _floats(outputs: Outputs) -> Arrays:
    return {name: each for name, each in outputs.items() if each is not None and is_float(each)}


def _apart(a: np.ndarray | None, b: np.ndarray | None) -> Floor:
    return Floor() if a is None or b is None or a.shape != b.shape else distance(a, b)


def _changed(outputs: Outputs, other: Outputs) -> list[str]:
    return [name for name, each in _floats(outputs).items() if _apart(each, other.get(name)).two]


def _low(moves: list[float]) -> float:
    """The lower quartile: on a tie itself, half of the nudges jump."""
    return sorted(moves)[len(moves) // 4] if moves else 0.0
