"""Holds back a recording's lines while the process may be no rank, and its passes no training."""

import tempfile
from pathlib import Path

from parity.subjects.script.lines import Line, Tensor
from parity.subjects.script.recording import Writer


class Draft:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._values = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._lines: list[tuple[Line, int]] = []

    def add(self, line: Line) -> None:
        self._lines.append((line, 0))

    def add_values(self, line: Tensor, data: memoryview) -> None:
        self._values.write(data)
        self._values.flush()  # or a forked process would write it once more
        self._lines.append((line, data.nbytes))

    def copy_to(self, writer: Writer) -> None:
        with self._values as values:
            values.seek(0)
            for line, size in self._lines:
                if isinstance(line, Tensor) and not line.parts:
                    writer.add_values(line, values.read(size))
                else:
                    writer.add(line)
