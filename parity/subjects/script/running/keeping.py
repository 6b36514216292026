"""Frees the large arrays that no recording needs any longer."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from parity.subjects.script.encoding import decoded
from parity.subjects.script.lines import Tensor
from parity.subjects.script.pool import Pool

Which = Callable[[Tensor], bool]


class Keeper:
    def __init__(self, folder: Path) -> None:
        """`folder` has the folders of all recordings."""
        self._folder, self._pool = folder, Pool(folder / "any")
        self._forgotten: dict[Path, list[Which]] = defaultdict(list)

    def forget(self, which: Which, recordings: Iterable[Path]) -> None:
        """To read one of those tensors afterwards raises `NotKept`."""
        for each in recordings:
            self._forgotten[each].append(which)
        self.sweep()

    def sweep(self) -> None:
        if not self._pool.is_empty():
            self._pool.keep_only({name for line in self._needed() for name in line.parts})

    def _needed(self) -> Iterator[Tensor]:
        for index in self._folder.glob("*/rank*.jsonl"):
            for text in index.read_text().split("\n")[:-1]:
                if (parsed := json.loads(text)).get("parts") and parsed["kept"]:
                    line = decoded(Tensor, parsed)
                    if not any(which(line) for which in self._forgotten[index.parent]):
                        yield line
