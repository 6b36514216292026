"""Where a rank's data came from, and what the reference is fed in place of its own.

Both sides of the probe read these, so they need only the standard library.
"""

from dataclasses import dataclass, field
from typing import Literal

Level = Literal["indices", "samples", "batches", "inputs"]
"""From where on the reference is fed, earliest first. Random draws are fed at every level."""
SUMMARY = 0
"""The `sources` line that holds a rank's `Sources`. The others hold what those refer to."""


@dataclass
class Batch:
    """One that a `DataLoader` has delivered."""

    step: int
    rows: int
    indices: list[int] | None
    """None if the data set is not read by number."""
    samples: int
    collated: int
    """Checksums, before and after `collate_fn`."""
    states: dict[str, str] = field(default_factory=dict)
    """For `samples` and `collated`: the global generators before that stage, if it draws."""
    own_generator: list[str] = field(default_factory=list)
    """The stages that have drawn from another generator."""
    is_one_index: bool = False
    """The data set is given the index itself, and no list."""
    pickles: int = 0
    """The line that holds the samples and the batch, if they were kept."""


@dataclass
class Epoch:
    """One iteration over a `DataLoader`."""

    data_set: str
    """Its type and size, by which another run knows it."""
    size: int | None
    """None if it is not read by number."""
    length: int | None
    trained: bool = False
    ended: bool = False
    batches: list[Batch] = field(default_factory=list)
    order: list[list[int]] = field(default_factory=list)
    """The sampler's batches of indices, as numbers in the data set that any `Subset` is of."""
    whole_size: int | None = None
    """Of that data set."""
    is_whole: bool = False
    """The order goes on to the epoch's end."""
    reorders: bool = False
    """The sampler gives another order each time, all by itself."""
    epoch_is_set: bool | None = None
    """Of a `DistributedSampler` that shuffles: whether `set_epoch` has been called."""


@dataclass
class Draw:
    step: int
    dtype: str
    shape: list[int]
    mark: int
    values: int
    """The line that holds them."""


@dataclass
class Sources:
    epochs: list[Epoch] = field(default_factory=list)
    draws: dict[str, list[Draw]] = field(default_factory=dict)
    """By the place in the code: the random numbers that training draws, outside its loaders."""
    set_up: dict[str, int] = field(default_factory=dict)
    """By place: a checksum of the first numbers that were drawn before that, but for weights."""
    is_fed: bool = False
    apart: dict[str, list[int]] = field(default_factory=dict)
    """For `samples` and `collated`: the ranks whose own the fed reference has not arrived at."""
    misfits: list[str] = field(default_factory=list)
    """What the fed reference could not take, each in words."""


@dataclass(frozen=True)
class Part:
    """Some rows of one of the candidate's batches, draws or passes."""

    rank: int
    number: int
    start: int
    stop: int
    epoch: int = 0


@dataclass
class FedEpoch:
    batches: list[list[Part]]
    ends: bool


@dataclass
class FedLoader:
    epochs: list[FedEpoch | None]
    """None for one that trains nothing."""
    own_length: int | None
    length: int | None
    """What `len` is to say instead, since schedules are computed from it."""


@dataclass
class FedDraws:
    theirs: str
    """The candidate's place."""
    draws: list[list[Part]]
    is_by_rows: bool


@dataclass
class Feed:
    """For one rank of the reference."""

    recording: str
    level: Level
    loaders: dict[str, FedLoader] = field(default_factory=dict)
    draws: dict[str, FedDraws] = field(default_factory=dict)
    passes: dict[str, list[list[Part]]] = field(default_factory=dict)
    """By step."""
