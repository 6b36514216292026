"""A recorded trace on disk: one safetensors file per rank, with its index in the metadata."""

import json
import math
import os
import uuid
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import ml_dtypes  # noqa: F401  (safetensors asks NumPy for "bfloat16" by name)
import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from parity.calibrate.noise import Noise
from parity.core.errors import UsageError
from parity.core.files.text import TOO_DEEP, json_is_too_deep
from parity.core.keys import Key
from parity.core.records import Check

FORMAT, PACKED_FORMAT = 1, 2
"""safetensors limits its header to 100 MB. So a very long trace has its index as a tensor,
and its small tensors end to end in another."""
MAX_INDEX_BYTES = 1 << 30
_ROOM_IN_HEADER = 20 << 20  # for the index; the tensors' own lines take as much again
_SMALL = 1 << 16
DTYPES = (
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_FORMAT_KEY = "parity_format"
_INDEX_KEY = "parity_index"
_PACKED_KEY = "parity_packed"


class Entry(BaseModel):
    step: int
    check: Check
    name: str
    copies: NonNegativeInt = 1
    """0 for None; more than 1 where the replicas within one process differ."""
    replicated: bool = False
    """The process held several replicas."""
    axis: int | None = None
    """The axis along which the ranks' tensors are joined."""
    noise: Noise | None = None

    def key(self, copy: int = 0) -> str:
        return f"{f'copy{copy}/' if copy else ''}{self.step}/{self.check}/{self.name}"


class Launch(BaseModel):
    """Which process wrote a file. It tells the files of one run from those of another."""

    rank: NonNegativeInt = 0
    world_size: PositiveInt = 1
    run: str = ""
    started: float | None = None
    """When the process began, if the ranks are known to live at the same time."""
    serial: int = 0
    """How often such a process had recorded to this path before."""


class Index(BaseModel):
    launch: Launch
    finished: float
    backend: str
    draws: NonNegativeInt = 0
    """The number of nudged runs behind the calibration."""
    eps: float | None = None
    entries: list[Entry]
    """In execution order."""
    packed: dict[str, tuple[NonNegativeInt, str, tuple[NonNegativeInt, ...]]] = {}
    """For each packed tensor: its offset in bytes, dtype and shape."""


def path_of(path: Path, rank: int) -> Path:
    """Rank 0 has the path itself, and the others lie beside it."""
    if path.is_dir():
        path = path / "trace.safetensors"
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if rank else path


def write(path: Path, index: Index, tensors: Mapping[str, np.ndarray]) -> None:
    text = json.dumps(index.model_dump(exclude={"packed"}))
    metadata = {_FORMAT_KEY: str(FORMAT), _INDEX_KEY: text}
    if len(text) + sum(map(len, tensors)) > _ROOM_IN_HEADER:
        metadata, tensors = {_FORMAT_KEY: str(PACKED_FORMAT)}, _packed(index, tensors)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would make it private, whatever the umask
        save_file(dict(tensors), draft, metadata)
        draft.chmod(mode)
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Can't write the trace {path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def _packed(index: Index, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    packed, places, large = bytearray(), {}, {}
    for key, each in tensors.items():
        if each.nbytes > _SMALL:
            large[key] = each
        else:
            places[key] = len(packed), each.dtype.name, each.shape
            packed += each.tobytes()
    text = json.dumps(index.model_dump(exclude_defaults=True) | {"packed": places}).encode()
    return large | {
        _INDEX_KEY: np.frombuffer(text, np.uint8),
        _PACKED_KEY: np.frombuffer(packed, np.uint8),
    }


class File:
    """One rank's file. Tensors are read when they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.index = self._read_index()
        except FileNotFoundError:
            raise self.error("no such file") from None
        except OSError as error:
            raise self.error(f"it can't be read ({error.strerror or error})") from None
        self.entries = {(e.step, Key.named(e.check, e.name)): e for e in self.index.entries}

    def copies(self, entry: Entry) -> list[np.ndarray]:
        try:
            return [self._tensor(entry.key(copy)) for copy in range(entry.copies)]
        except (SafetensorError, AttributeError, TypeError, ValueError, OverflowError) as error:
            raise self.error(f"{entry.name} can't be read ({error})") from None

    def shape(self, entry: Entry) -> tuple[int, ...]:
        if place := self.index.packed.get(entry.key()):
            return place[2]
        try:
            return tuple(self._file.get_slice(entry.key()).get_shape()) if entry.copies else ()
        except SafetensorError as error:
            raise self.error(f"{entry.name} can't be read ({error})") from None

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self.path}: {cause}")

    def _tensor(self, key: str) -> np.ndarray:
        if key not in self.index.packed:
            return self._file.get_tensor(key)
        offset, dtype, shape = self.index.packed[key]
        if dtype not in DTYPES:
            raise TypeError(f"it has the dtype {dtype!r:.40}")
        return np.frombuffer(self._packed, dtype, math.prod(shape), offset).reshape(shape).copy()

    @cached_property
    def _packed(self) -> np.ndarray:
        return self._file.get_tensor(_PACKED_KEY)

    def _read_index(self) -> Index:
        if self.path.exists() and not self.path.is_file():
            raise self.error("it is not a regular file")
        with self.path.open("rb") as file:
            start = file.read(9)
        if not start:
            raise self.error("the file is empty")
        if start[8:] != b"{":
            raise self.error("it is not a safetensors file, so not a trace from parity.record")
        try:
            self._file = safe_open(os.fspath(self.path), framework="numpy")
        except SafetensorError as error:
            raise self.error(f"the file is truncated or damaged ({error})") from None

        metadata = self._file.metadata() or {}
        if _FORMAT_KEY not in metadata:
            raise self.error("it is a safetensors file, but not a trace from parity.record")
        if (version := metadata[_FORMAT_KEY]) not in (str(FORMAT), str(PACKED_FORMAT)):
            newer = version.isdecimal() and float(version) > PACKED_FORMAT
            raise self.error(
                f"its format version is {version!r:.40}, and this release reads versions {FORMAT} "
                f"and {PACKED_FORMAT}"
                + (": a newer keras-parity wrote it, so upgrade" if newer else "")
            )
        try:
            text = metadata.get(_INDEX_KEY, "") if version == str(FORMAT) else self._packed_index()
            if json_is_too_deep(text):
                raise self.error(f"its index is damaged: {TOO_DEEP}")
            index = Index.model_validate(json.loads(text))
        except UsageError:
            raise
        except (ValueError, SafetensorError):
            raise self.error("the index in its metadata is damaged") from None
        return index

    def _packed_index(self) -> str:
        stored = self._file.get_slice(_INDEX_KEY)
        if stored.get_dtype() != "U8" or math.prod(stored.get_shape()) > MAX_INDEX_BYTES:
            raise self.error(
                f"its index is damaged, or over the limit of {MAX_INDEX_BYTES >> 30} GiB"
            )
        return self._file.get_tensor(_INDEX_KEY).tobytes().decode()


def open_trace(path: Path) -> list[File]:
    """Every rank's file, once they are shown to come from one run."""
    first = File(path_of(path, 0))
    launch = first.index.launch
    if launch.rank:
        raise first.error(f"it is rank {launch.rank}'s part; name the path given to parity.record")
    files = [first]
    for rank in range(1, launch.world_size):
        if not (other := path_of(path, rank)).exists():
            raise UsageError(
                f"{other}: no such file, though {launch.world_size} ranks ran. Rank {rank} did not "
                "finish, or wrote on another host; to record on one rank only, pass world_size=1"
            )
        files.append(File(other))
    last_start = max(each.index.launch.started or 0.0 for each in files)
    for rank, file in enumerate(files):
        expected = launch.model_copy(update={"rank": rank, "started": file.index.launch.started})
        if file.index.finished < last_start:
            raise file.error("it is left from an earlier run than the other ranks' files")
        if file.index.launch != expected:
            raise file.error(f"it is left from another run than {first.path.name}")
    if not any(entry.copies for file in files for entry in file.index.entries):
        raise first.error("the trace holds no tensors")
    return files
