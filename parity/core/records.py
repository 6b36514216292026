"""The records of results.json."""

from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, model_validator

Check = Literal[
    "start",
    "data",
    "placement",
    "forward",
    "outputs",
    "loss",
    "gradient",
    "update",
    "state",
    "replicas",
    "checkpoint",
    "metric",
    "precision",
]
CHECKS: tuple[Check, ...] = get_args(Check)

Norm = Literal["2-norm", "max norm", "entrywise", "float64", "fixed"]

CheckStatus = Literal["fail", "inconclusive", "not-run", "pass"]

Status = Literal[
    "crash", "timeout", "error", "fail", "inconclusive", "skip", "known-failure", "pass"
]
STATUSES: tuple[Status, ...] = get_args(Status)
"""From worst to best."""
FAILING: frozenset[Status] = frozenset({"crash", "timeout", "error", "fail"})


class Record(BaseModel):
    # Unknown fields are kept, so that merging never loses what another release wrote.
    model_config = ConfigDict(extra="allow", ser_json_inf_nan="strings", populate_by_name=True)


class HeatMapShard(Record):
    """A rectangle of a heat map, as start and stop in units of its `shape`, and who holds it."""

    ranks: list[int]
    rows: tuple[int, int]
    columns: tuple[int, int]


class HeatMap(Record):
    """The largest absolute error in each block of a tensor, seen as a matrix."""

    rows: str
    """What the rows stand for, such as "axis 0"."""
    columns: str
    shape: tuple[int, int]
    """The matrix's size before it was cut into blocks."""
    values: list[list[float]]
    row_boundaries: list[int] = []
    """Where one rank's shard ends and the next begins, in units of `shape`."""
    column_boundaries: list[int] = []
    shards: list[HeatMapShard] = []
    """Empty where it is not known which rank holds what."""
    mesh: dict[str, int] = {}
    """That of `shards`. A checkpoint is reloaded on another mesh than the job's."""


class TensorResult(Record):
    """The verdict on one tensor at one step. The figures are None after a structural failure."""

    check: Check
    name: str
    step: int
    status: CheckStatus
    layer: str = ""
    shape: tuple[int, ...] = ()
    norm: Norm | None = None
    """The norm in which the tensor came closest to its limit; gap and floor are in that norm."""
    gap: float | None = None
    floor: float | None = None
    ratio: float | None = None
    """gap ÷ floor. The tensor fails above `Result.k`."""
    sensitivity: float | None = None
    """An error of this share of its scale in any one entry would have failed; or of the whole
    tensor, where rounding hides a whole entry."""
    max_abs: float | None = None
    """The largest absolute error, which is also the `--atol` that would have passed."""
    max_abs_index: tuple[int, ...] | None = None
    max_rel: float | None = None
    max_rel_index: tuple[int, ...] | None = None
    cosine: float | None = None
    note: str = ""
    downstream: bool = False
    """It failed, but the first divergence accounts for that."""
    heat_map: HeatMap | None = None


class Divergence(Record):
    check: Check
    tensor: str
    step: int
    layer: str = ""
    direction: Literal["forward", "backward", "optimizer", ""] = ""


class Blame(Record):
    """The ranks on which the tensor of the first divergence is wrong."""

    mesh: dict[str, int]
    holders: list[int]
    """Those that hold any of it."""
    wrong: list[int] = []
    """Their piece differs from the reference."""
    apart: list[int] = []
    """Their piece differs from its first replica, and it is not known which of the two is right."""


class WeightPlacement(Record):
    name: str
    shape: tuple[int, ...]
    state: Literal["split", "gathered", "replicated"]
    local_shapes: list[tuple[int, ...]]
    """One per rank, read from the runtime."""
    reason: str = ""
    only_declared: bool = False
    """The engine says `split`, and there is no collective log to confirm it."""


class WaiverRecord(Record):
    """Tensors that were let through without being found equal, and what covers them."""

    name: str
    tensors: list[str]
    covered_by: Check | None


class SideRecord(Record):
    ranks: int
    devices: int | None
    """None for a recording that does not say."""
    device: str | None = None
    """Their kind: `cpu`, `cuda`, or `stand-in` where the CPU did what was asked of GPUs."""
    stood_in: list[str] = []
    """What was asked of GPUs. The code that does it there was not judged."""
    fed_from: str | None = None
    """Of a reference that was fed: `indices`, `samples`, `batches` or `inputs`."""


class JobRecord(Record):
    """The fields of a `Result`."""

    id: str
    selected_as: str = ""
    """The id by which `-k` knew the job, if its subject then decided some of the axes."""
    op: str
    case: str
    backend: str
    engine: str
    world_size: int
    mesh: dict[str, int] = {}
    """Sizes by axis name, whose product is `world_size`. A plain world size is the axis `world`."""
    dtype: str
    optimizer: str
    mode: str
    seed: int
    steps: int
    accumulate: int = 1
    """Micro-batches in each of the candidate's steps."""
    device: str | None = None
    """Of both sides. A file from before it was recorded has none."""
    tf32: bool = False
    fingerprint: str = ""
    """Of all that decided the job, by which `--resume` knows it again."""
    files_read: list[str] = []
    """The user's files that the fingerprint covers."""
    packages: list[str] = []
    """The installed packages that it covers."""
    variables: list[str] = []
    """The names of the environment variables that it covers."""
    status: Status
    checks: dict[Check, CheckStatus] = {}
    compared: dict[Check, tuple[int, int]] = {}
    """The number of tensors judged, and in all, over all steps."""
    steps_judged: int | None = None
    """Fewer than `steps` if the job stopped at a failure. None if it reached no verdict."""
    waivers: list[WaiverRecord] = []
    sides: dict[str, SideRecord] = {}
    """Of a script: what `reference` and `candidate` ran on."""
    first_divergence: Divergence | None = None
    blame: Blame | None = None
    split_fraction: float | None = None
    collectives: dict[str, int] | None = None
    message: str = ""
    reproduce: str = ""

    k: float | None = None
    """The limit on gap ÷ floor; 1 under fixed tolerances."""
    ratios: dict[Check, float] = {}
    """The largest gap ÷ floor of each check."""
    sensitivity: dict[Check, float] = {}
    """The largest sensitivity among the tensors of each check that passed."""
    diagnosis: list[str] = []
    notes: list[str] = []
    unexercised: list[str] = []
    """The paths that never ran, about which a pass says nothing."""
    details: str = ""
    """A traceback, or the stacks and last output of the processes."""
    tensors: list[TensorResult] = []
    """In the order of the run. A long run keeps its first two steps and its worst."""
    tensors_left_out: int = 0
    """How many passing tensors were dropped from `tensors`, to keep a large run's file small."""
    plan: list[WeightPlacement] = []
    drift: list[float] = []
    """After each step, the relative distance between the weights of two free-running sides."""
    times: dict[str, float] = {}
    """Warmed-up seconds per call of `reference` and `candidate`, where they were measured."""
    seconds: float = 0.0

    @model_validator(mode="after")
    def _with_a_mesh(self) -> Self:
        """A file from before there were meshes has only the world size."""
        self.mesh = self.mesh or {"world": self.world_size}
        return self
