"""A run on disk. Each rank appends its arrays to one file, and a line about each to another.

A script's probe uses this too, so NumPy is imported only where an array is asked for.
"""

import contextlib
import copy
import json
import math
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING

from parity.core.errors import UsageError
from parity.subjects.script import lines, pool
from parity.subjects.script.encoding import encoded
from parity.subjects.script.lines import FORMAT, End, Header, Kind, Step, Tensor, Variable

if TYPE_CHECKING:
    import numpy as np


_in_memory: "weakref.WeakValueDictionary[object, np.ndarray]" = weakref.WeakValueDictionary()
"""So that replicas share one array."""


def index_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.jsonl"


def done_path(folder: Path, rank: int) -> Path:
    """It holds the world size, and exists once the rank has nothing more to record."""
    return folder / f"rank{rank}.done"


def all_done(folder: Path, since: float = 0.0) -> bool:
    try:
        marks = [done_path(folder, rank) for rank in range(int(done_path(folder, 0).read_text()))]
        return all(each.stat().st_mtime >= since for each in marks)
    except (OSError, ValueError):
        return False


class Writer:
    def __init__(
        self, folder: Path, rank: int, world_size: int, backend: str, alone: bool = False
    ) -> None:
        """A recording that is to stand `alone` puts nothing in the pool."""
        folder.mkdir(parents=True, exist_ok=True)
        self._pool = None if alone else pool.Pool(folder)
        self._done, self.world_size = done_path(folder, rank), world_size
        self._done.unlink(missing_ok=True)
        self._index = index_path(folder, rank).open("w", buffering=1)
        self._arrays = index_path(folder, rank).with_suffix(".bin").open("wb")
        self._header = Header(
            format=FORMAT, rank=rank, world_size=world_size, backend=backend, started=time.time()
        )
        self.add(self._header)

    def start_over(self) -> None:
        for file in (self._index, self._arrays):
            file.seek(0)
            file.truncate()
        self.add(self._header)

    def add(self, line: lines.Line) -> None:
        self._index.write(encoded(line) + "\n")

    def add_values(self, line: Tensor, data: bytes | memoryview) -> None:
        """The line has their dtype and shape already."""
        line = replace(line, parts=(), kept=True, times=1.0)
        if self._pool and len(data) >= pool.SMALLEST:
            self._pool.put(parts := pool.names_of(memoryview(data)), memoryview(data))
            self.add(replace(line, parts=parts))
            return
        offset = self._arrays.tell()
        self._arrays.write(data)
        self._arrays.flush()
        self.add(replace(line, offset=offset))

    def add_array(self, line: Tensor, array: "np.ndarray") -> None:
        line = replace(line, dtype=array.dtype.name, shape=array.shape, largest=None)
        self.add_values(line, array.ravel().view("uint8").data)

    def add_bytes(self, line: Tensor, data: bytes) -> None:
        self.add_values(replace(line, dtype="uint8", shape=(len(data),)), data)

    def close(
        self, problem: str = "", run: str = "", packages: dict[str, str] | None = None
    ) -> None:
        self.add(End(finished=time.time(), problem=problem, run=run, packages=packages or {}))
        self._arrays.close()
        self._index.close()
        self._done.write_text(str(self.world_size))


class Rank:
    """One rank's recording. Arrays are read when they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.models: dict[int, str] = {}
        self.layers: dict[int, list[lines.Name]] = {}
        self.variables: dict[int, Variable] = {}
        self.steps: dict[int, Step] = {}
        self.evaluations: dict[int, Step] = {}
        self.printed = ""
        """What it has printed since training began, if that was asked for."""
        self.end: End | None = None
        self._tensors: dict[tuple[Kind, int], dict[lines.Place, Tensor]]
        self._tensors = defaultdict(dict)
        first, *rest = self._lines()
        if not isinstance(first, Header):
            raise self._error("it does not begin with a header")
        self.header, self.rank = first, first.rank
        for line in rest:
            match line:
                case Tensor(dtype=""):
                    self._tensors[line.kind, line.step].pop(line.place, None)
                case Tensor():
                    self._tensors[line.kind, line.step][line.place] = line
                case lines.Model():
                    self.models[line.id] = line.label
                case lines.Layer():
                    self.layers[line.id] = line.names
                case Variable():
                    self.variables[line.id] = line
                case Step():
                    (self.steps if line.step > 0 else self.evaluations)[line.step] = line
                case End():
                    self.end = line

    def evaluating(self) -> "Rank":
        """The same recording, with its evaluations among its steps."""
        view = copy.copy(self)
        view.steps = self.steps | self.evaluations
        return view

    def tensors(self, kind: Kind, step: int) -> list[Tensor]:
        return list(self._tensors[kind, step].values())

    def all_tensors(self) -> Iterator[Tensor]:
        return (line for each in self._tensors.values() for line in each.values())

    def find(
        self, kind: Kind, step: int, of: int, part: str = "", batch: int = 0, call: int = 1
    ) -> Tensor | None:
        return self._tensors[kind, step].get((of, part, batch, call))

    def like(self, other: Tensor) -> Tensor | None:
        """What another run of the same script recorded in the same place."""
        return self.find(other.kind, other.step, *other.place)

    def read(self, line: Tensor) -> "np.ndarray":
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
        import numpy as np

        if not line.parts:
            with self._opened_at(line) as (file, size):
                return np.fromfile(file, np.uint8, size).view(line.dtype).reshape(line.shape)
        if (array := _in_memory.get(line.content)) is None:
            array = np.empty(math.prod(line.shape), line.dtype)
            self.read_into(array.view(np.uint8).data, line)
            if line.times != 1:
                array *= line.times
            array.flags.writeable, _in_memory[line.content] = False, array
        return array.reshape(line.shape)

    def read_bytes(self, line: Tensor) -> bytes:
        self.read_into(memoryview(data := bytearray(size_of(line))), line)
        return bytes(data)

    def read_into(self, data: memoryview, line: Tensor) -> None:
        """What is stored, which is yet to be multiplied by the line's `times`."""
        if line.parts:
            pool.Pool(self.path.parent).read_into(data, line)
        else:
            with self._opened_at(line) as (file, _):
                file.readinto(data)

    def is_same(self, ours: Tensor | None, theirs: Tensor | None) -> bool:
        """To the bit."""
        if not (ours and theirs and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)):
            return False
        if ours.parts:
            return ours.content == theirs.content
        return self.read_bytes(ours) == self.read_bytes(theirs)

    def get(self, kind: Kind, step: int, of: int, part: str = "") -> "np.ndarray | None":
        line = self.find(kind, step, of, part)
        return None if line is None else self.read(line)

    @contextlib.contextmanager
    def _opened_at(self, line: Tensor) -> Iterator[tuple[BufferedReader, int]]:
        """The file, and how many of its next bytes are the array's."""
        try:
            size, path = size_of(line), self.path.with_suffix(".bin")
            if line.offset + size > path.stat().st_size:
                raise ValueError(f"{path.name} is cut short")
            with path.open("rb") as file:
                file.seek(line.offset)
                yield file, size
        except (OSError, TypeError, ValueError) as error:
            raise self._error(f"an array can't be read ({error})") from None

    def _lines(self) -> Iterator[lines.Line]:
        try:
            # What follows the last newline was being written when the rank ended.
            texts = self.path.read_text().split("\n")[:-1]
            if (version := json.loads(texts[0])["format"]) not in lines.READABLE_FORMATS:
                raise self._error(
                    f"its format version is {version!r}, and this release reads up to {FORMAT}"
                )
            yield from map(lines.line_from, texts)
        except UsageError:
            raise
        except OSError as error:
            raise self._error(f"it can't be read ({error.strerror})") from None
        except (ValueError, LookupError, TypeError):
            raise self._error("it is damaged, or is not from parity script --record") from None

    def _error(self, cause: str) -> UsageError:
        return UsageError(f"{self.path}: {cause}")


def size_of(line: Tensor) -> int:
    """In bytes. Each dtype's name but one holds the number of its bits."""
    if not (bits := re.search(r"\d+", "8" if line.dtype == "bool" else line.dtype)):
        raise ValueError(f"{line.dtype!r} is no dtype")
    return math.prod(line.shape) * math.ceil(int(bits[0]) / 8)


def ranks_in(folder: Path) -> list[Rank]:
    """Those that began to record, whether or not they finished."""
    found = [Rank(each) for each in folder.glob("rank*.jsonl") if each.stat().st_size]
    return sorted(found, key=lambda each: each.rank)


def open_recording(folder: Path) -> list[Rank]:
    """Every rank's part, once they are shown to be whole and to come from one run."""
    if not index_path(folder, 0).exists():
        raise UsageError(f"{folder}: it has no rank0.jsonl, so it is not from --record")
    ranks = [Rank(index_path(folder, 0))]
    world_size = ranks[0].header.world_size
    for rank in range(1, world_size):
        if not (path := index_path(folder, rank)).exists():
            raise UsageError(
                f"{path}: no such file, though {world_size} ranks ran. Copy every host's files here"
            )
        ranks.append(Rank(path))
    last_start = max(each.header.started for each in ranks)
    for number, each in enumerate(ranks):
        if not each.end:
            raise UsageError(f"{each.path}: rank {number} did not finish its recording")
        if any(line.parts for line in each.all_tensors()):
            raise UsageError(f"{each.path}: it is not from parity script --record")
        stale = not each.end.run and each.end.finished < last_start - _CLOCKS_APART
        stale |= bool(ranks[0].end and ranks[0].end.run != each.end.run)
        if stale or (each.rank, each.header.world_size) != (number, world_size):
            raise UsageError(f"{each.path}: it is left from another run than the other ranks'")
    return ranks


_CLOCKS_APART = 2.0
"""In seconds, between hosts. Ranks that train together can't finish before another begins, which
is all that tells a stale one where they have no token of their run."""
