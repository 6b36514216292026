"""The lines of a rank's index, in the order of the run. A later line overrides an earlier one."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Literal, get_args

from parity.core.indices import Index, positions
from parity.subjects.script.encoding import AtLeast, decoded

FORMAT, READABLE_FORMATS = 2, (1, 2)
"""Format 1 lacks `cache` tensors, and the fields of a `Step` from `dropouts` on."""

BY_HAND = "by hand"
"""In a `Step`, the optimizer of a weight that no `torch.optim.Optimizer` updates."""

SUMMED = 16
"""So many neighbours on its last axis make one entry of an output that is `summed`."""

NonNegativeInt = Annotated[int, AtLeast(0)]
Shape = tuple[NonNegativeInt, ...]
Runs = list[list[tuple[NonNegativeInt, NonNegativeInt]]]
"""An `Index`: for each axis, the start and stop of each run of positions."""
Name = tuple[int, str]
"""The number of a model, and a path in it."""
Place = tuple[int, str, int, int]
"""What tells a tensor from the others of its kind in a step: `of`, `part`, `batch` and `call`."""
Kind = Literal[
    "value",
    "start",
    "gradient",
    "unclipped",
    "reduced",
    "slot",
    "input",
    "output",
    "loss",
    "cache",
    "sources",
    "border",
]
"""A variable has a `value` as a step begins, and a `start` once it has been given another. A
`gradient` is what the optimizer gets, and is `reduced` if the optimizer leaves it changed. A
`cache` is a layer's buffer that no checkpoint holds, as the first step begins. `sources` are bytes
that tell where the data came from, and `border` is bytes that tell where a run stood."""


@dataclass(kw_only=True)
class Header:
    line: Literal["header"] = "header"
    format: int
    rank: NonNegativeInt
    world_size: Annotated[int, AtLeast(1)]
    backend: str
    started: float


@dataclass(kw_only=True)
class Model:
    """A module that is part of no other."""

    line: Literal["model"] = "model"
    id: int
    label: str


@dataclass(kw_only=True)
class Layer:
    line: Literal["layer"] = "layer"
    id: int
    names: list[Name]


@dataclass(kw_only=True)
class Variable:
    line: Literal["variable"] = "variable"
    id: int
    names: list[Name]
    """Empty for a tensor that only an optimizer holds."""
    role: Literal["weight", "frozen", "buffer"]
    whole: Shape | None = None
    """The shape of which the runtime says that this is a part."""
    index: Runs | None = None
    start: NonNegativeInt | None = None
    """Where it begins in the flattened whole, if it is a flat shard."""
    gathered: bool = False
    """The runtime gathers it from the data ranks before it is used, as FSDP and ZeRO-3 do."""


@dataclass(kw_only=True)
class Tensor:
    line: Literal["tensor"] = "tensor"
    kind: Kind
    step: int
    of: int = 0
    """A variable's or a layer's id; for a loss, the number of the backward pass."""
    part: str = ""
    batch: int = 0
    """Which of the step's forward passes."""
    call: int = 1
    dtype: str = ""
    """A line without one withdraws the earlier one in its place."""
    shape: Shape = ()
    offset: NonNegativeInt = 0
    whole: Shape | None = None
    index: Runs | None = None
    term: tuple[int, ...] = ()
    factor: float = 1.0
    tracked: bool = False
    """Of an input: it wants a gradient, as what an earlier stage of a pipeline sends does."""
    # A recording that `--record` has written needs none of the following.
    parts: tuple[str, ...] = ()
    """The names of the pool's files that hold it, if its rank's own file does not."""
    kept: bool = True
    """Whether those were written. If not, the names still tell what it is the same as."""
    times: float = 1.0
    """It is what they hold times this, as a clipped gradient is."""
    largest: float | None = None
    """Of floats in the pool: the size of the largest, if that is known."""
    summed: int = 0
    """Of an output that is recorded as sums of neighbours: how long its last axis really is."""

    @property
    def content(self) -> tuple[tuple[str, ...], str, float]:
        return self.parts, self.dtype, self.times

    @property
    def place(self) -> Place:
        return self.of, self.part, self.batch, self.call


@dataclass(kw_only=True)
class Dropout:
    """One place where a mask would have been drawn."""

    layers: list[int]
    """Those that it is inside, from the outermost."""
    batch: int
    kind: str = ""
    """The operator, if it is no plain dropout: `feature_dropout` drops whole channels."""
    rate: float | None
    """None for a module of the script's own whose rate is unknown."""
    recomputed: bool = False
    """It is in a backward pass, as under activation checkpointing."""
    mask: int | None = None
    """A checksum of the generator's state, which would have decided the mask."""
    value: int | None = None
    """A checksum of what it was given, unless all of that is one number."""
    rows: int = 0
    """A checksum of the inputs of the pass."""


@dataclass(kw_only=True)
class Step:
    line: Literal["step"] = "step"
    step: int
    """The passes without gradients that follow the update of step n are a step of their own, -n."""
    skipped: bool = False
    """Loss scaling found an overflow."""
    batches: list[int] = field(default_factory=list)
    """The forward passes that a gradient came back through."""
    called: list[int] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)
    """The layers that the script itself called."""
    reached: list[int] = field(default_factory=list)
    """The variables that have had a gradient."""
    optimizers: dict[int, str] = field(default_factory=dict)
    settings: dict[int, dict[str, float]] = field(default_factory=dict)
    """By variable: the learning rate and the like."""
    float32_correction: bool = False
    """The optimizer ran compiled, capturable or differentiable: Adam then corrects in float32."""
    dropout: bool = False
    uncompiled: bool = False
    """The script's compiler was turned off, so that its tensors could be seen."""
    random: list[int] = field(default_factory=list)
    """The layers that drew random numbers in spite of dropout being off."""
    shrunk: bool | None = None
    """Whether the gradients got smaller on their way to the optimizer, if that could be seen."""
    dropouts: list[Dropout] | None = None
    """None if they could not be told apart, as in compiled code."""
    rescaled: bool | None = None
    """Whether the gradients changed in size after the backward pass, but for torch's clipping."""
    unused: list[Place] = field(default_factory=list)
    """Of the reference: the outputs that no gradient came back through."""
    unjoined: list[int] = field(default_factory=list)
    """Of a reference of several ranks: the layers whose outputs could not be put together."""
    autocast: str = ""
    """The dtype of any autocast that a layer was called under."""
    casts: list[str] = field(default_factory=list)
    """Of a run in float64: the narrower types that its training has asked for."""
    devices: list[str] = field(default_factory=list)
    """Those that hold this rank's variables. An accelerator's name tells its host apart too."""
    stood_in: list[str] = field(default_factory=list)
    """What the script has asked of GPUs, and has had done on the CPU."""
    compiled: list[str] = field(default_factory=list)
    """What the script has run through `torch.compile`, each with the compiler's options."""
    compiler_off: bool = False
    """All that has run as it is written."""
    without_optimizer: bool = False
    """The first step began before any `torch.optim.Optimizer` existed."""
    added_up: bool = False
    """The script keeps the sum of its passes' gradients by itself, so ours stands in for that."""
    dry: bool = False
    """Of the first step: it began with a dry run, whose passes and losses are left out."""
    undone: int = 0
    """So many steps came before the first one, and were undone."""
    may_be_undone: bool = False
    """Of the first step: the script keeps its first weights, and was not watched for long."""
    sites: dict[str, str] = field(default_factory=dict)
    """The user's line that first called `backward`, `step`, or a layer by its id."""
    tokens: dict[int, int] = field(default_factory=dict)
    """By pass: how many rows of the model's output a gradient came back through."""
    idle_patterns: list[str] = field(default_factory=list)
    """Those of a Keras layout map that match no variable."""
    idle_layout: bool = False
    """All of its patterns are idle."""
    traced: bool = False
    """It is a jax script's, and was read from the marks in its programs."""
    splits_batch: bool = False
    """The devices each have a part of the inputs, though those are recorded whole."""
    keeps_all: bool = False
    """Its dropout has had masks that keep every entry."""
    held_back: int = 0
    """How many gradients `optax.MultiSteps` has added up since it last moved the weights."""
    infers: bool = False
    """It has forward passes and nothing else."""
    is_cut_short: bool = False
    """Of one that `infers`: not all of its passes were recorded."""
    has_unmatched: bool = False
    """Of one that `infers`: a decoder's later passes are left out of its `batches`."""
    drops_repeats: bool = False
    """Of an evaluation: its results went through accelerate's `gather_for_metrics`."""
    has_next_weights: bool = False
    """Of an evaluation: it began with the weights that the next step does."""


@dataclass(kw_only=True)
class End:
    line: Literal["end"] = "end"
    finished: float
    problem: str = ""
    run: str = ""
    """A token that all ranks of one run have, if they could agree on one."""
    packages: dict[str, str] = field(default_factory=dict)
    """The versions of Python and of what the script has imported."""


Line = Header | Model | Layer | Variable | Tensor | Step | End
_KINDS: dict[str, type[Line]] = {each.line: each for each in get_args(Line)}


def line_from(text: str) -> Line:
    parsed = json.loads(text)
    return decoded(_KINDS[parsed["line"]], parsed)


def runs_of(index: Index | None) -> Runs | None:
    def runs(along: range | tuple[int, ...]) -> list[tuple[int, int]]:
        if isinstance(along, range) and along.step == 1:
            return [(along.start, along.stop)] if along else []
        found: list[tuple[int, int]] = []
        for at in along:
            found.append((found.pop()[0] if found and found[-1][1] == at else at, at + 1))
        return found

    return None if index is None else [runs(each) for each in index]


def index_from(runs: Runs | None) -> Index | None:
    if runs is None:
        return None
    return tuple(positions([at for run in axis for at in range(*run)]) for axis in runs)
